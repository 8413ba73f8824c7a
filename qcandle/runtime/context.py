"""`Context`: all that changes while a model reads a text."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.interface import Reading
from qcandle.errors import FormatError, InputError
from qcandle.runtime import saving
from qcandle.runtime.damage import check_results
from qcandle.runtime.drafter import Drafter, Observer, rehearsed_steps
from qcandle.runtime.runner import Result, Runner
from qcandle.runtime.sequence import TokenSequence
from qcandle.text.tokenizer import checked_ids

CHUNK = 512  # tokens of a prompt in one step
_CHUNK_WITH_RESULTS = 64
_RUN = 128  # items that are compared at once, which is far quicker than one by one


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    most = min(len(first), len(second))
    start = 0
    while start < most and first[start : start + _RUN] == second[start : start + _RUN]:
        start += _RUN
    return next((index for index in range(start, most) if first[index] != second[index]), most)


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a path is a str or a Path, not a {type(path).__name__}")
    return Path(path)


class _Claim:
    """Held by the thread that is using a context. Another gets an error: waiting would only mix the two texts."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise InputError("another thread is using this context; give each thread its own")

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Context:
    """One thread at a time may use a context; any number of contexts may share a model."""

    def __init__(self, runner: Runner, max_length: int | None, path: str | os.PathLike[str] | None = None) -> None:
        config = runner.config
        if max_length is not None and (not isinstance(max_length, Integral) or max_length < 1):
            raise InputError(f"max_length must be a positive whole number, not {max_length!r}")
        self._runner = runner
        if path is None:
            self._sequence = TokenSequence(runner.program.new_cache())
        else:
            self._sequence, max_length = saving.restore(_as_path(path), runner, max_length)
        self._claim = _Claim()
        self._max_length = int(max_length or config.context_length)
        if config.learned_positions and self._max_length > config.context_length:
            raise InputError(f"max_length is {max_length}, but this model knows {config.context_length} positions")
        self._drafter: Drafter | None = runner.new_drafter(self._max_length) if runner.new_drafter else None

    def __len__(self) -> int:
        return len(self._sequence.tokens)

    def __bool__(self) -> bool:
        return True

    @property
    def tokens(self) -> list[int]:
        return self._sequence.tokens[:]

    @property
    def max_length(self) -> int:
        return self._max_length

    def feed(self, ids: Iterable[int], *, all_logits: bool = False) -> NDArray[np.float32]:
        """Read more tokens, and return the logits after the last, or after each."""
        with self._claim:
            before = len(self)
            tokens = self._checked(ids, before)
            if all_logits:
                logits = self._gather(tokens, "logits")
            else:
                last_chunk = (len(tokens) - 1) // CHUNK * CHUNK
                self._skim(tokens[:last_chunk])
                logits = step([Feed(self, tokens[last_chunk:], 1)])[0]
            try:
                check_results(logits)
            except FormatError:
                self.rewind(before)
                raise
            return logits

    def hidden_states(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """Read more tokens. Return (layers + 1, len(ids), width): each layer's input, then the normalized output."""
        with self._claim:
            return self._gather(self._checked(ids, len(self)), "hidden states").swapaxes(0, 1)

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        with self._claim:
            if not isinstance(length, Integral) or not 0 <= length <= len(self):
                raise InputError(f"cannot rewind to {length!r}: the context holds {len(self)} tokens")
            self._sequence.truncate(int(length))

    def copy(self) -> "Context":
        twin = Context(self._runner, self._max_length)
        with self._claim:
            twin._sequence = self._sequence.copy()
            twin._drafter = self._drafter.copy() if self._drafter else None
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file from which `model.context(path=path)` goes on, with the same bits."""
        with self._claim:
            self._catch_up()
            saving.save(_as_path(path), self._runner, self._sequence, self._max_length)

    def _checked(self, ids: Iterable[int], after: int) -> list[int]:
        tokens = checked_ids(ids, self._runner.vocabulary_size)
        if not tokens:
            raise InputError("the prompt is empty: there must be at least one token to read")
        self._check_room(after + len(tokens))
        return tokens

    def _check_room(self, length: int) -> None:
        if length > self._max_length:
            raise InputError(f"the prompt has {length} tokens, but the context holds {self._max_length}")

    def _keep_prefix(self, tokens: list[int]) -> list[int]:
        """Rewind to what the context shares with `tokens` and need not read again; return the rest of them."""
        with self._claim:
            self.rewind(shared_length(self._sequence.tokens, tokens))
            self._sequence.drop_uncached()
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
        return Reading(self._sequence.cache, self._sequence.end, ids, outputs, self._max_length)

    def _prepare_to_generate(self) -> None:
        self._runner.program.prepare([self._reading([0], 1)], "logits")

    def _rehearse(self) -> None:
        """Compile the kernels for steps of every size."""
        runner = self._runner
        for size, outputs in rehearsed_steps(self._max_length):
            reading = self._reading([0] * size, outputs)
            runner.program.prepare([reading], "logits")
            if runner.has_prediction_layer and outputs:
                runner.program.prepare([reading._replace(outputs=size)], "embeddings")
                runner.program.prepare([reading._replace(ids=[0] * outputs)], "logits and embeddings")
        if self._drafter:
            self._drafter.rehearse()

    def _catch_up(self) -> None:
        """After a rewind or an interrupted step, the cache may be behind the tokens."""
        sequence = self._sequence
        sequence.rollback()
        while known := sequence.tokens[sequence.cached : sequence.cached + sequence.step_size(CHUNK)]:
            sequence.begin()
            self._runner.step([self._reading(known, 0)], "logits")
            sequence.commit(known, [])


class Feed(NamedTuple):
    context: Context
    ids: list[int]  # checked
    outputs: int  # results are wanted for so many of the last
    guessed: int = 0  # so many of the last join the context only once confirmed. If all, they follow earlier guesses.
    is_drafted: bool = False  # the context's drafter will be asked what follows


def step(feeds: Sequence[Feed], result: Result = "logits") -> NDArray[np.float32]:
    """One pass of the model over distinct contexts."""
    with ExitStack() as claims:
        for context, ids, _, guessed, _ in feeds:
            claims.enter_context(context._claim)
            context._check_room(len(context) + len(ids))
            if guessed < len(ids):
                context._catch_up()
            context._sequence.begin(guessed)
        readings = [feed.context._reading(feed.ids, feed.outputs) for feed in feeds]
        first = feeds[0].context
        if len(feeds) == 1 and feeds[0].is_drafted and first._runner.has_prediction_layer:
            results, states = first._runner.step_with_states(readings[0])
            cast(Observer, first._drafter).observe(first._sequence.tokens + feeds[0].ids, states)
        else:
            results = first._runner.step(readings, result)
        for context, ids, _, guessed, _ in feeds:
            certain = len(ids) - guessed
            context._sequence.commit(ids[:certain], ids[certain:])
        return results
