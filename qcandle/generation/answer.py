"""An answer as it grows, token by token: its text, and why it ends."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from qcandle.errors import InputError
from qcandle.generation.logprobs import TokenLogprob
from qcandle.generation.options import Options
from qcandle.generation.prompts import Prepared
from qcandle.generation.transcript import ChatTranscript, Transcript
from qcandle.replies.events import Reply
from qcandle.text.tokenizer import Tokenizer, checked_ids

FinishReason = Literal["stop", "length", "cancelled"]
NO_LIMIT = -1  # as `max_tokens`, for llama.cpp's clients


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None = None  # one for each of `tokens`, if they were asked for
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a conversation's next message."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in extras.items() if value}


def _limit(name: str, given: int | None, room: int) -> int:
    if given is not None and (not isinstance(given, Integral) or given < NO_LIMIT):
        raise InputError(f"{name} must be a whole number of 0 or more, or -1 for no limit, not {given!r}")
    return room if given is None or given == NO_LIMIT else min(room, given)


class Answer:
    def __init__(self, tokenizer: Tokenizer, prompt: Prepared, room: int, options: Options) -> None:
        self.limit = _limit("max_tokens", options.get("max_tokens"), room)
        self._reasoning_limit = _limit("max_reasoning_tokens", options.get("max_reasoning_tokens"), room)
        self._thought_end = deque(prompt.thought_end(tokenizer) if self._reasoning_limit < room else [])
        stop = options.get("stop")
        stops = (
            [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        )
        texts = [s for s in stops if isinstance(s, str)]
        vocabulary = tokenizer._vocabulary
        if "" in texts:
            raise InputError("a stop string cannot be empty")
        self._stop_ids = {*vocabulary.turn_ends, *(vocabulary.controls.get(text) for text in texts)}
        self._stop_ids.update(checked_ids((s for s in stops if not isinstance(s, str)), len(tokenizer)))
        parser = prompt.parser()
        self._transcript = (
            ChatTranscript(tokenizer, prompt.ids, parser, texts) if parser else Transcript(tokenizer, prompt.ids, texts)
        )
        self.events = self._transcript.events
        self._pieces: list[str] = []
        self.prompt = prompt.ids
        self.reasoning_tokens = 0
        self.tokens = list[int]()
        self.logprobs = None if options.get("logprobs") is None else list[TokenLogprob]()
        self.ending: TokenLogprob | None = None  # of the token that ended the turn
        self.finish_reason: FinishReason | None = None if self.limit else "length"

    @property
    def stop_text(self) -> str | None:
        """The stop string that ended it."""
        return self._transcript.stop_text

    @property
    def urged(self) -> int | None:
        """The next token of the mark that ends a thought, once that has used up its tokens."""
        is_due = self._transcript.is_thinking and self.reasoning_tokens >= self._reasoning_limit
        return self._thought_end[0] if is_due and self._thought_end else None

    def add(self, token: int, logprob: TokenLogprob | None) -> str:
        """Take a sampled token, and return the text that is now certain."""
        transcript = self._transcript
        reason: FinishReason | None = "stop"
        piece = ""
        if token in self._stop_ids:
            self.ending = logprob
        else:
            self.tokens.append(token)
            if logprob and self.logprobs is not None:
                self.logprobs.append(logprob)
            if token == self.urged:
                self._thought_end.rotate(-1)
            self.reasoning_tokens += transcript.is_thinking
            piece = transcript.add(token)
            reason = "length" if len(self.tokens) == self.limit else None
        if reason or transcript.has_ended:
            piece += transcript.finish()
        self._pieces.append(piece)
        self.finish_reason = "stop" if transcript.has_ended else reason
        return piece

    def completion(self) -> Completion:
        reply = Reply.from_events(self.events[:])
        return Completion(
            text="".join(self._pieces),
            tokens=self.tokens[:],
            prompt_tokens=self.prompt[:],
            finish_reason=self.finish_reason or "cancelled",
            logprobs=None if self.logprobs is None else self.logprobs[:],
            content=reply.content,
            reasoning=reply.reasoning,
            tool_calls=reply.tool_calls,
        )
