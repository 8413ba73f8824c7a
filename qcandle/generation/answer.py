"""An answer as it grows, token by token: its text, and why it ends."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from qcandle.errors import InputError
from qcandle.generation.logprobs import TokenLogprob
from qcandle.generation.options import Options
from qcandle.generation.stopping import StopFilter
from qcandle.text.tokenizer import Detokenizer, Tokenizer, checked_ids

FinishReason = Literal["stop", "length", "cancelled"]
NO_LIMIT = -1  # as `max_tokens`, for llama.cpp's clients


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None = None  # one for each of `tokens`, if they were asked for


class Answer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], room: int, options: Options) -> None:
        max_tokens = options.get("max_tokens")
        stop = options.get("stop")
        if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < NO_LIMIT):
            raise InputError(f"max_tokens must be a whole number of 0 or more, or -1 for no limit, not {max_tokens!r}")
        stops = (
            [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        )
        texts = [s for s in stops if isinstance(s, str)]
        vocabulary = tokenizer._vocabulary
        if "" in texts:
            raise InputError("a stop string cannot be empty")
        self._stop_ids = {*vocabulary.turn_ends, *(vocabulary.controls.get(text) for text in texts)}
        self._stop_ids.update(checked_ids((s for s in stops if not isinstance(s, str)), len(tokenizer)))
        self._filter = StopFilter(texts)
        self._detokenizer = Detokenizer(tokenizer, after=prompt)
        self.limit = room if max_tokens is None or max_tokens == NO_LIMIT else min(room, max_tokens)
        self._pieces: list[str] = []
        self.prompt = prompt
        self.tokens = list[int]()
        self.logprobs = None if options.get("logprobs") is None else list[TokenLogprob]()
        self.ending: TokenLogprob | None = None  # of the token that ended the turn
        self.finish_reason: FinishReason | None = None if self.limit else "length"

    def add(self, token: int, logprob: TokenLogprob | None) -> str:
        """Take a sampled token, and return the text that is now certain."""
        reason: FinishReason | None = "stop"
        text = ""
        if token in self._stop_ids:
            self.ending = logprob
        else:
            self.tokens.append(token)
            if logprob and self.logprobs is not None:
                self.logprobs.append(logprob)
            text = self._detokenizer.add(token)
            reason = "length" if len(self.tokens) == self.limit else None
        piece = self._filter.add(text + self._detokenizer.finish() if reason else text)
        piece += self._filter.finish() if reason else ""
        self._pieces.append(piece)
        self.finish_reason = "stop" if self._filter.has_stopped else reason
        return piece

    def completion(self) -> Completion:
        reason = self.finish_reason or "cancelled"
        logprobs = None if self.logprobs is None else self.logprobs[:]
        return Completion("".join(self._pieces), self.tokens[:], self.prompt[:], reason, logprobs)
