"""The messages of a chat, and the context that has read them."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import qcandle
from qcandle.cli import answers, console
from qcandle.errors import InputError

if TYPE_CHECKING:
    from qcandle.generation.options import Options

Message = dict[str, Any]
_ROOM_FOR_ANSWER = 512  # tokens, or a quarter of a small context
_GREETING = {"role": "user", "content": "Hi"}


class Conversation:
    def __init__(
        self, model: "qcandle.Model", system: str | None, context_length: int | None, given: "Options"
    ) -> None:
        self._context = model.context(max_length=context_length)
        if not model.tokenizer.chat_template:
            raise InputError("this model has no chat template; give one with --chat-template, or use `qcandle run`")
        self._model = model
        self._options: Options = {**answers.for_output(given), "context": self._context}
        self.system = system
        self.turns: list[Message] = []
        self._forgotten = 0  # of the turns, which no longer fit in a prompt but are still saved

    def rehearse(self) -> None:
        """Compile all that an answer may need, so that none pauses for it. This also tries the settings."""
        from qcandle.generation.options import for_plain_prompt

        self._context._rehearse()
        self._model._prepared([_GREETING], self._options)
        plain: Options = {**for_plain_prompt(self._options), "max_tokens": 1, "context": None}
        self._model.generate([0], **plain)

    def _with_system(self, turns: list[Message]) -> list[Message]:
        return turns if self.system is None else [{"role": "system", "content": self.system}, *turns]

    @property
    def messages(self) -> list[Message]:
        return self._with_system(self.turns)

    def replace(self, messages: list[Message]) -> None:
        self._model._prepared([*messages, _GREETING], self._options)  # the template may refuse them
        has_system = bool(messages) and messages[0]["role"] == "system"
        self.system = messages[0]["content"] if has_system else None
        self.turns = messages[has_system:]
        self._forgotten = 0

    def clear(self) -> None:
        self.turns = []
        self._forgotten = 0

    def _fitted(self, turns: list[Message]) -> list[Message]:
        """Less as many of the oldest as leaves room to answer. The last is a question."""
        length = self._context.max_length
        max_tokens = self._options.get("max_tokens") or 0
        most = length - min(max_tokens if max_tokens > 0 else _ROOM_FOR_ANSWER, length // 4)
        later = range(self._forgotten + 1, len(turns))
        starts = [self._forgotten, *(index for index in later if turns[index]["role"] == "user")]
        for dropped, start in enumerate(starts):  # noqa: B007
            ids = self._model._encode(self._with_system(turns[start:]), self._options)
            if len(ids) <= most:
                break
        self._context._checked(ids, 0)  # a message that can never fit costs no history
        if dropped:
            console.notice(f"the context is full: forgetting the oldest {dropped} of {len(starts) - 1} turns")
        self._forgotten = start
        return turns[start:]

    def _answer(self, turns: list[Message], report: console.Reporter) -> None:
        prompt = self._with_system(self._fitted(turns))
        with self._model.stream(prompt, **self._options) as stream, suppress(KeyboardInterrupt):
            answers.write_answer(stream, report)
        report.silence()
        console.write("\n")
        done = stream.result
        assert done
        answers.note_if_cut_short(done, self._options.get("max_tokens"), self._context.max_length)
        self.turns = [*turns, done.message]

    def ask(self, text: str, report: console.Reporter) -> None:
        self._answer([*self.turns, {"role": "user", "content": text}], report)

    def retry(self, report: console.Reporter) -> None:
        """With the next seed, if one was given: the same would give the same answer."""
        from qcandle.generation.sampling import nth_seed

        questions = [index for index, turn in enumerate(self.turns) if turn["role"] == "user"]
        if not questions:
            raise InputError("there is no answer to try again")
        self._options["seed"] = nth_seed(self._options.get("seed"), 1)
        self._answer(self.turns[: questions[-1] + 1], report)
