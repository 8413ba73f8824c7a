"""Finding the assistant's tokens in a conversation, with any chat template.

Each answer is learned after the very ids that generation would feed for the messages before it. Usually each of those
prompts begins with the turn before, and a conversation is one text. Where a template rewrites earlier turns, as Qwen3's
does to drop their reasoning, another text begins.
"""

import re
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from qcandle.errors import InputError, QcandleError
from qcandle.runtime.context import shared_length
from qcandle.text.messages import Disguise, Message, for_template, plain
from qcandle.text.tokenizer import Tokenizer
from qcandle.training.examples import Lesson

_PLACEHOLDER = "31415926535897932384"  # digits survive any filter
_NO_THOUGHTS = "\n</think>\n\n"  # or else the answer would be taken for reasoning
_TODAY = datetime(2025, 1, 1)  # some templates write the date, and a run must read the same ids on any day
_BESIDE_CONTENT = ("tool_calls", "reasoning_content", "reasoning", "thinking")


def conversation_lessons(
    tokenizer: Tokenizer, messages: Sequence[Message], variables: Mapping[str, Any], first: int = 1
) -> list[Lesson]:
    """Of the assistant's messages from the index `first` on. One that opens a conversation answers nothing."""
    messages = list(map(for_template, plain(messages)))
    template = _Template(tokenizer, variables)
    lessons: list[Lesson] = []
    for index, message in enumerate(messages):
        if not _is_learned(message) or index < first:
            continue
        lesson = template.turn(messages[:index], message)
        if lessons and _begins_with(lesson.ids, lessons[-1].ids):
            earlier = lessons.pop()
            lesson = Lesson(lesson.ids, [*earlier.is_target, *lesson.is_target[len(earlier.ids) :]])
        lessons.append(lesson)
    if not lessons:
        raise InputError('there is nothing to learn: no message with the role "assistant" follows another')
    return lessons


def _is_learned(message: Message) -> bool:
    if not re.fullmatch("[a-z_0-9]+", message["role"]):  # a template would write "Assistant" as a third party
        raise InputError(f'a "role" is a word in lower case, such as "assistant", not {reprlib.repr(message["role"])}')
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise InputError(f'a message\'s "weight" must be 0 or 1, not {reprlib.repr(weight)}')
    return message["role"] == "assistant" and bool(weight)


def _begins_with(ids: Sequence[int], start: Sequence[int]) -> bool:
    return ids[: len(start)] == start


class _Template:
    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = {"strftime_now": _TODAY.strftime, **variables}
        self._disguise = Disguise(tokenizer._controls)

    def turn(self, before: Sequence[Message], message: Message) -> Lesson:
        prompt = self._render(before, add_generation_prompt=True)
        whole = self._render([*before, message], add_generation_prompt=False)
        if whole.startswith(prompt):
            self._check_written(before, message, whole)
        else:
            opened = prompt[shared_length(prompt, whole) :]
            whole = prompt + self._as_given(before, message, opened)

        prompt_ids = self._tokenizer._opened(self._encode(prompt))
        whole_ids = self._tokenizer._opened(self._encode(whole))
        if _begins_with(whole_ids, prompt_ids):
            answer = whole_ids[len(prompt_ids) :]
        else:  # a token spans the two, which generation could not give
            answer = self._encode(whole.removeprefix(prompt), continues=True)
        return Lesson.answering(prompt_ids, self._to_end_of_turn(answer))

    def _render(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        variables = {**self._variables, "add_generation_prompt": add_generation_prompt}
        turns = self._tokenizer._habits.with_system_in_place(list(map(dict, messages)))
        return self._tokenizer._render_chat(turns, variables, self._disguise)

    def _encode(self, text: str, *, continues: bool = False) -> list[int]:
        return self._tokenizer._encode(text, self._tokenizer._specials, self._disguise.reveal, continues=continues)

    def _check_written(self, before: Sequence[Message], message: Message, whole: str) -> None:
        """A template passes over the fields that it does not know."""
        for field in filter(message.get, _BESIDE_CONTENT):
            without = {key: value for key, value in message.items() if key != field}
            if self._is_written_as([*before, without], whole):
                if field == "tool_calls":  # the model would learn to say nothing
                    raise InputError("the chat template leaves out 'tool_calls', so they cannot be learned")
                warnings.warn(f"the chat template leaves out {field!r}, so that is not learned", stacklevel=1)

    def _is_written_as(self, messages: Sequence[Message], text: str) -> bool:
        try:
            return self._render(messages, add_generation_prompt=False) == text
        except QcandleError:  # so it needs what they lack
            return False

    def _as_given(self, before: Sequence[Message], message: Message, opened: str) -> str:
        """An answer and its ending, for a template that never writes one after its own prompt.

        DeepSeek-R1's prompt has `opened` a <think>, which it drops from answers. Mistral's moves the system message.
        """
        if others := [field for field in _BESIDE_CONTENT if message.get(field)]:
            raise InputError(f"the chat template does not show how the model writes {others[0]!r} after its prompt")
        marked = self._render([*before, {"role": "assistant", "content": _PLACEHOLDER}], add_generation_prompt=False)
        _, placeholder, ending = marked.rpartition(_PLACEHOLDER)
        if not placeholder:
            raise InputError("the chat template leaves out the assistant's messages")
        content: str = self._disguise.hide({"content": message["content"]})["content"]
        if opened.rstrip().endswith("<think>") and "</think>" not in content:
            return _NO_THOUGHTS + content + ending
        return content.removeprefix(opened) + ending

    def _to_end_of_turn(self, answer: list[int]) -> list[int]:
        """Generation stops there, so what follows is the template's. Some end a turn only by starting the next."""
        vocabulary = self._tokenizer._vocabulary
        for index, token in enumerate(answer):
            if token in vocabulary.turn_ends:
                return answer[: index + 1]
        end = vocabulary.eos if vocabulary.eot is None else vocabulary.eot
        return answer if end is None else [*answer, end]
