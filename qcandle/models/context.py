"""`Context`: all that changes while a model reads a text."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import InputError
from qcandle.models.runner import Runner
from qcandle.nn.batch import Reading
from qcandle.text.tokenizer import checked_ids

CHUNK = 512  # tokens of a prompt in one step
_CHUNK_WITH_LOGITS = 128


class Context:
    """One thread at a time may use a context; any number of contexts may share a model."""

    def __init__(self, runner: Runner, max_length: int | None) -> None:
        if max_length is not None and (not isinstance(max_length, Integral) or max_length < 1):
            raise InputError(f"max_length must be a positive whole number, not {max_length!r}")
        self._runner, self._cache = runner, runner.decoder.new_cache()
        self._max_length = max_length or runner.decoder.config.context_length
        self._tokens: list[int] = []

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def max_length(self) -> int:
        return self._max_length

    def feed(self, ids: Iterable[int], *, all_logits: bool = False) -> NDArray[np.float32]:
        """Read more tokens, and return the logits after the last, or after each."""
        tokens = self._checked(ids)
        if not all_logits:
            *_, (_, logits) = self._read(tokens)
            return logits[0]  # type: ignore[no-any-return]
        every = np.empty((len(tokens), self._runner.decoder.vocabulary_size), np.float32)
        for done, logits in self._read(tokens, all_logits=True):
            every[done - len(logits) : done] = logits
        return every

    def _checked(self, ids: Iterable[int]) -> list[int]:
        tokens = checked_ids(ids, self._runner.decoder.vocabulary_size)
        if not tokens:
            raise InputError("the prompt is empty: there must be at least one token to read")
        if len(self) + len(tokens) > self._max_length:
            raise InputError(
                f"the prompt has {len(self) + len(tokens)} tokens, but the context holds {self._max_length}"
            )
        return tokens

    def _read(self, tokens: list[int], *, all_logits: bool = False) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """After each chunk: (tokens read so far, its logits). Without `all_logits`, only the very last are made."""
        size = _CHUNK_WITH_LOGITS if all_logits else CHUNK
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            done = start + len(chunk)
            yield done, feed_together([(self, chunk, len(chunk) if all_logits else int(done == len(tokens)))])


def feed_together(feeds: Sequence[tuple[Context, list[int], int]]) -> NDArray[np.float32]:
    """One step over (context, checked ids, how many logits) of distinct contexts of one model."""
    logits = feeds[0][0]._runner.step([Reading(c._cache, len(c), ids, outputs) for c, ids, outputs in feeds])
    for context, ids, _ in feeds:
        context._tokens += ids
    return logits
