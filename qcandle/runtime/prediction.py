"""A model's multi-token-prediction layer as a drafter. It reads the final states that the model's own steps leave."""

from bisect import bisect_left
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.interface import Program, Reading
from qcandle.runtime.context import CHUNK, shared_length
from qcandle.runtime.drafter import rehearsed_steps

Rows = NDArray[np.float32]


class PredictionLayer:
    """It is a program of its own, with its own caches, which borrows the table and the head of the model's."""

    def __init__(self, model: Program, own: Program) -> None:
        self.program = own
        self._model = model
        self._unused_cache = model.new_cache()
        self._borrowed("token embeddings", [0] * CHUNK)  # it grows to its full size now, before threads share it

    def _borrowed(self, result: str, ids: Sequence[int], *given: Rows) -> Rows:
        reading = Reading(self._unused_cache, 0, ids, len(ids), CHUNK, given=given)
        return self._model.run([reading], result)[0].astype(np.float32, copy=False)

    def read(self, reading: Reading, states: Rows) -> Rows:
        """Each of its tokens comes with the state of the one before."""
        given = self._borrowed("token embeddings", reading.ids), states
        return self.program.run([reading._replace(given=given)], "states")[0].astype(np.float32, copy=False)

    def rehearse_head(self) -> None:
        self._model.prepare([Reading(self._unused_cache, 0, [0], 1, CHUNK)], "logits of states")

    def logits(self, state: Rows) -> Rows:
        row: Rows = self._borrowed("logits of states", [0], state)[0]
        return row


class Predictor:
    """States that it never saw, as of a restored context or a batch, are left out of the text that it reads."""

    def __init__(self, layer: PredictionLayer, max_length: int) -> None:
        self._layer = layer
        self._max_length = max_length
        self._cache = layer.program.new_cache()
        self._text: list[int] = []  # that the states belong to
        self._positions: list[int] = []  # in the text, of the states that the cache has read
        self._unread: dict[int, Rows] = {}  # states, by position
        self._guessed = 0  # tokens that the cache has read after those
        self._state = np.empty((0, 0), np.float32)  # that gave the last logits

    def _follow(self, text: list[int]) -> None:
        """A state was read together with the token after it."""
        shared = shared_length(self._text, text)
        if shared < len(self._text):
            self._unread = {position: state for position, state in self._unread.items() if position < shared}
            del self._positions[bisect_left(self._positions, shared - 1) :]
        self._text = text

    def observe(self, text: list[int], states: Rows) -> None:
        start = len(text) - len(states)
        self._follow(text)
        del self._positions[bisect_left(self._positions, start) :]
        if len(self._unread) >= CHUNK:
            self._read_until(start, outputs=0)
        self._unread.update(enumerate(states, start))

    def _read(self, ids: list[int], states: Rows, outputs: int) -> None:
        start = len(self._positions) + self._guessed
        self._state = self._layer.read(Reading(self._cache, start, ids, outputs, self._max_length), states)

    def _read_until(self, end: int, outputs: int) -> None:
        self._guessed = 0
        waiting = sorted(position for position in self._unread if position < end)
        for start in range(0, len(waiting), CHUNK):
            positions = waiting[start : start + CHUNK]
            states = np.stack([self._unread.pop(position) for position in positions])
            ids = [self._text[position + 1] for position in positions]
            self._read(ids, states, outputs if start + CHUNK >= len(waiting) else 0)
            self._positions += positions

    def logits(self, text: list[int], most: int) -> Rows | None:
        self._follow(text)
        if len(text) - 2 not in self._unread:
            return None
        self._read_until(len(text) - 1, outputs=1)
        return self._layer.logits(self._state)

    def logits_after(self, guess: int) -> Rows:
        self._read([guess], self._state, outputs=1)
        self._guessed += 1
        return self._layer.logits(self._state)

    def rehearse(self) -> None:
        for size, outputs in rehearsed_steps(self._max_length):
            self._layer.program.prepare(
                [Reading(self._cache, 0, [0] * size, min(outputs, 1), self._max_length)], "states"
            )
        self._layer.rehearse_head()

    def copy(self) -> Self:
        twin = copy(self)
        twin._cache = self._cache.copy()
        twin._positions = self._positions[:]
        twin._unread = self._unread.copy()
        return twin
