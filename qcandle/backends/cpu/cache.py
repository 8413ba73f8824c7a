"""What a text leaves behind: keys and values, in float16 segments that never move, and any recurrent state."""

import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.kernels.memory import View, view_at, zeros
from qcandle.kernels.vector import Vec

SEGMENT = 128  # positions. It fixes the order of attention's sums, so changing it changes the last bits of logits.


class Heads(NamedTuple):
    query: int
    key_value: int
    size: int

    @property
    def group(self) -> int:
        """Query heads that share one key-value head."""
        return self.query // self.key_value

    @property
    def segment(self) -> np.dtype[np.void]:
        """One key-value head's part of a segment. Keys are transposed, so that a lane is a position."""
        return np.dtype([("keys", "f2", (self.size, SEGMENT)), ("values", "f2", (SEGMENT, self.size))])


def segments_in(positions: Any) -> Any:
    return (positions + SEGMENT - 1) // SEGMENT


def _copied(array: NDArray[Any]) -> NDArray[Any]:
    twin = zeros(array.dtype, *array.shape)
    twin.view(np.uint8)[:] = array.view(np.uint8)
    return twin


class Cache:
    """Keys and values can be cut back to any position. A recurrent state can only go back to where it was saved."""

    def __init__(self, attention_layers: int, heads: Heads, state_floats: int) -> None:
        self._layers = attention_layers
        self._heads = heads
        self._state = zeros(np.float32, state_floats)
        self._saved: tuple[int, NDArray[np.float32] | None] = 0, None
        self._set_segments([])
        self.length = 0  # positions that it holds, or -1 while a step is changing it

    @property
    def is_recurrent(self) -> bool:
        return bool(self._state.size)

    def _set_segments(self, segments: list[NDArray[np.void]]) -> None:
        table = np.array([segment.ctypes.data for segment in segments], np.int64)
        self._segments = segments
        self._table = table
        self.addresses = (table.ctypes.data, self._state.ctypes.data)

    def reserve(self, positions: int) -> None:
        if (missing := segments_in(positions) - len(self._segments)) > 0:
            shape = self._layers, self._heads.key_value
            self._set_segments(self._segments + [zeros(self._heads.segment, *shape) for _ in range(missing)])

    def save(self) -> None:
        if self.is_recurrent:
            self._saved = self.length, self._state.copy()

    def go_back(self, position: int) -> None:
        """Afterwards `length` is that position, or an earlier one from which the text must be read again."""
        if not self.is_recurrent:
            self.length = position
        elif not 0 <= self.length <= position:
            self._saved = self._saved if self._saved[0] <= position else (0, None)
            self.length = -1
            self._state[:] = 0 if self._saved[1] is None else self._saved[1]
            self.length = self._saved[0]

    def copy(self) -> "Cache":
        twin = copy.copy(self)
        twin._state = _copied(self._state)
        twin._set_segments([_copied(segment) for segment in self._segments])
        return twin


def cached_head(table: Vec, segment: Vec, layer: Vec, head: Vec, heads: Heads) -> View:
    """Inside a kernel: a record of `heads.segment`."""
    address = view_at(table, np.int64, (1,))[segment]
    return view_at(address, heads.segment, (1, heads.key_value)).at(layer, head)
