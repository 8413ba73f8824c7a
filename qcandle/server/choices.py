"""An answer in the shapes of OpenAI's two APIs, whole or in parts."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from qcandle.generation.constraint import SchemaConstraint
from qcandle.generation.logprobs import TokenLogprob
from qcandle.generation.request import Request
from qcandle.generation.stopping import StopFilter
from qcandle.server import tools
from qcandle.server.engine import Job
from qcandle.server.offsets import Offsets
from qcandle.server.schemas import Function
from qcandle.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # of the prompt's tokens in it, if log-probabilities are wanted


class Choice:
    def __init__(self, index: int, request: Request, constraint: SchemaConstraint | None, tokenizer: Tokenizer) -> None:
        self.index = index
        self.answer = request.answer
        self._tokenizer = tokenizer
        self.job = Job(request, constraint)
        self.jobs = [self.job]

    def _text(self, token: int) -> str:
        return self._tokenizer._piece(token, special=True).decode("utf-8", "backslashreplace")

    async def _pieces(self) -> AsyncIterator[tuple[str, list[TokenLogprob]]]:
        sent = 0
        async for piece, count in self.job:
            logprobs = (self.answer.logprobs or [])[sent:count]
            sent = count
            if piece or logprobs:
                yield piece, logprobs

    def parts(self) -> AsyncIterator[dict[str, Any]]:
        """The entries of `choices` in a stream."""
        raise NotImplementedError

    async def whole(self) -> dict[str, Any]:
        raise NotImplementedError


class TextChoice(Choice):
    """With `echo`, `prompt_scores` is the job that gives the prompt's log-probabilities."""

    echo: Echo | None = None
    prompt_scores: Job | None = None

    def _part(
        self, text: str, entries: list[TokenLogprob], offsets: list[int], reason: str | None = None
    ) -> dict[str, Any]:
        logprobs = None
        if self.answer.logprobs is not None:
            texts = [self._text(entry.token) for entry in entries]
            scores = [max(e.logprob, _LEAST_LOGPROB) if e.logprob <= 0 else None for e in entries]
            tops = [
                {self._text(t): max(p, _LEAST_LOGPROB) for t, p in reversed(e.top.items())} if e.logprob <= 0 else None
                for e in entries
            ]
            logprobs = {"tokens": texts, "token_logprobs": scores, "top_logprobs": tops, "text_offset": offsets}
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    async def parts(self) -> AsyncIterator[dict[str, Any]]:
        if self.echo is not None:
            first = TokenLogprob(self.answer.prompt[0], float("nan"), {})  # nothing predicts it
            entries = [first, *[entry async for entry in self.prompt_scores]] if self.prompt_scores else []
            yield self._part(self.echo.text, entries, self.echo.offsets)
        offsets = Offsets(self._tokenizer, len(self.echo.text) if self.echo else 0, self.answer.prompt)
        async for piece, entries in self._pieces():
            yield self._part(piece, entries, [offsets.add(entry.token) for entry in entries])
        # Evaluation clients drop the last entry of an echo unseen, so the token that ended the turn must have one.
        ending = [self.answer.ending] if self.answer.ending and self.echo is not None else []
        yield self._part(
            "", ending, [offsets.add(entry.token) for entry in ending], self.answer.finish_reason or "stop"
        )

    async def whole(self) -> dict[str, Any]:
        parts = [part async for part in self.parts()]
        logprobs = parts[-1]["logprobs"] and {
            key: [x for part in parts for x in part["logprobs"][key]] for key in parts[-1]["logprobs"]
        }
        return parts[-1] | {"text": "".join(part["text"] for part in parts), "logprobs": logprobs}


class ChatChoice(Choice):
    """While `functions` are on offer, text that may begin a call is held back until the end."""

    functions: dict[str, Function]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        raw = list(self._tokenizer._piece(token, special=True))
        return {"token": self._text(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": raw}

    def _logprobs(self, entries: list[TokenLogprob]) -> dict[str, Any] | None:
        content = [
            self._entry(e.token, e.logprob) | {"top_logprobs": [self._entry(*top) for top in e.top.items()]}
            for e in entries
        ]
        return None if self.answer.logprobs is None else {"content": content}

    def _part(self, delta: dict[str, Any], entries: list[TokenLogprob], reason: str | None = None) -> dict[str, Any]:
        return {
            "index": self.index,
            "delta": delta,
            "logprobs": self._logprobs(entries) if entries else None,
            "finish_reason": reason,
        }

    def _message(self) -> tuple[dict[str, Any], str]:
        done = self.answer.completion()
        calls = list[dict[str, Any]]()
        if self.functions:
            shown = b"".join(self._tokenizer._piece(token, special=True) for token in done.tokens)
            before, calls = tools.parse(shown.decode("utf-8", "replace"), self.functions)
        reason = self.answer.finish_reason or "stop"
        if calls:
            return {
                "role": "assistant",
                "content": before or None,
                "tool_calls": calls,
            }, "tool_calls" if reason == "stop" else reason
        return {"role": "assistant", "content": done.text}, reason

    async def parts(self) -> AsyncIterator[dict[str, Any]]:
        yield self._part({"role": "assistant", "content": ""}, [])
        controls = set(self._tokenizer._vocabulary.controls.values())
        before_calls = StopFilter(tools.OPENINGS if self.functions else ())
        sent = ""
        async for piece, entries in self._pieces():
            tokens = self.answer.tokens if self.functions else []
            is_held = before_calls.has_stopped or not controls.isdisjoint(tokens[:])
            if (text := "" if is_held else before_calls.add(piece)) or entries:
                sent += text
                yield self._part({"content": text}, entries)
        message, reason = self._message()
        calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", []))]
        rest = (message["content"] or "")[len(sent.lstrip() if calls else sent) :]
        if rest or calls:
            yield self._part({"content": rest, "tool_calls": calls or None}, [])
        yield self._part({}, [], reason)

    async def whole(self) -> dict[str, Any]:
        async for _ in self.job:
            pass
        message, reason = self._message()
        logprobs = self._logprobs(self.answer.logprobs or [])
        return {"index": self.index, "message": message, "logprobs": logprobs, "finish_reason": reason}
