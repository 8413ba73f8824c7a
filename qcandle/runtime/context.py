"""`Context`: all that changes while a model reads a text."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.batch import Reading, Result
from qcandle.errors import InputError
from qcandle.runtime.runner import Runner
from qcandle.text.tokenizer import checked_ids

CHUNK = 512  # tokens of a prompt in one step
_CHUNK_WITH_RESULTS = 64


def shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class Context:
    """One thread at a time may use a context; any number of contexts may share a model."""

    def __init__(self, runner: Runner, max_length: int | None) -> None:
        config = runner.decoder.config
        if max_length is not None and (not isinstance(max_length, Integral) or max_length < 1):
            raise InputError(f"max_length must be a positive whole number, not {max_length!r}")
        self._runner = runner
        self._cache = runner.decoder.new_cache()
        self._max_length = int(max_length or config.context_length)
        if config.learned_positions and self._max_length > config.context_length:
            raise InputError(f"max_length is {max_length}, but this model knows {config.context_length} positions")
        self._tokens: list[int] = []
        self._changes = 0

    def __len__(self) -> int:
        return len(self._tokens)

    def __bool__(self) -> bool:
        return True

    @property
    def tokens(self) -> list[int]:
        return self._tokens[:]

    @property
    def max_length(self) -> int:
        return self._max_length

    def feed(self, ids: Iterable[int], *, all_logits: bool = False) -> NDArray[np.float32]:
        """Read more tokens, and return the logits after the last, or after each."""
        tokens = self._checked(ids, len(self))
        if all_logits:
            return self._gather(tokens, "logits")
        self._skim(tokens[: (len(tokens) - 1) // CHUNK * CHUNK])
        return step([Feed(self, tokens[(len(tokens) - 1) // CHUNK * CHUNK :], 1)])[0]

    def hidden_states(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """Read more tokens. Return (layers + 1, len(ids), width): each layer's input, then the normalized output."""
        return self._gather(self._checked(ids, len(self)), "hidden states").swapaxes(0, 1)

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        if not isinstance(length, Integral) or not 0 <= length <= len(self):
            raise InputError(f"cannot rewind to {length!r}: the context holds {len(self)} tokens")
        del self._tokens[length:]
        self._changes += 1
        self._cache.go_back(len(self))

    def copy(self) -> "Context":
        twin = copy.copy(self)
        twin._tokens = self._tokens[:]
        twin._cache = self._cache.copy()
        return twin

    def _checked(self, ids: Iterable[int], after: int) -> list[int]:
        tokens = checked_ids(ids, self._runner.decoder.vocabulary_size)
        if not tokens:
            raise InputError("the prompt is empty: there must be at least one token to read")
        if after + len(tokens) > self._max_length:
            raise InputError(f"the prompt has {after + len(tokens)} tokens, but the context holds {self._max_length}")
        return tokens

    def _keep_prefix(self, tokens: list[int]) -> list[int]:
        """Rewind to what the context shares with `tokens` and need not read again; return the rest of them."""
        self.rewind(shared_length(self._tokens, tokens))
        self.rewind(self._cache.length)
        return tokens[len(self) :]

    def _skim(self, tokens: list[int]) -> None:
        for start in range(0, len(tokens), CHUNK):
            step([Feed(self, tokens[start : start + CHUNK], 0)])

    def _results(self, tokens: list[int], result: Result) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """(where a chunk starts, a row for each of its tokens)"""
        for start in range(0, len(tokens), _CHUNK_WITH_RESULTS):
            chunk = tokens[start : start + _CHUNK_WITH_RESULTS]
            yield start, step([Feed(self, chunk, len(chunk))], result)

    def _gather(self, tokens: list[int], result: Result) -> NDArray[np.float32]:
        for start, rows in self._results(tokens, result):
            if not start:
                every = np.empty((len(tokens), *rows.shape[1:]), np.float32)
            every[start : start + len(rows)] = rows
        return every

    def _reading(self, ids: list[int], outputs: int) -> Reading:
        """After a rewind or an interrupted step, a recurrent state must first catch up with the tokens."""
        self._cache.go_back(len(self))
        while self._cache.length < len(self):
            known = self._tokens[self._cache.length : self._cache.length + CHUNK]
            self._runner.step([Reading(self._cache, known, 0, self._max_length)], "logits")
        return Reading(self._cache, ids, outputs, self._max_length)


class Feed(NamedTuple):
    context: Context
    ids: list[int]  # checked
    outputs: int  # results are wanted for so many of the last


def step(feeds: Sequence[Feed], result: Result = "logits") -> NDArray[np.float32]:
    """One pass of the model over distinct contexts."""
    results = feeds[0].context._runner.step([context._reading(ids, n) for context, ids, n in feeds], result)
    for context, ids, _ in feeds:
        context._tokens += ids
        context._changes += 1
    return results
