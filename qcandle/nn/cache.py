"""The key-value cache: float16, in segments that are added as text is read and never move."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.memory import View, view_at, zeros
from qcandle.cpu.vector import Vec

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


class KeyValueCache:
    def __init__(self, layers: int, heads: Heads) -> None:
        self._layers, self._heads = layers, heads
        self._segments: list[NDArray[np.void]] = []
        self._addresses = np.empty(0, np.int64)
        self.table = 0  # the address of the segments' addresses

    def reserve(self, positions: int) -> None:
        if (missing := segments_in(positions) - len(self._segments)) > 0:
            shape = self._layers, self._heads.key_value
            segments = self._segments + [zeros(self._heads.segment, *shape) for _ in range(missing)]
            addresses = np.array([segment.ctypes.data for segment in segments], np.int64)
            self._segments, self._addresses, self.table = segments, addresses, addresses.ctypes.data


def cached_head(table: Vec, segment: Vec, layer: Vec, head: Vec, heads: Heads) -> View:
    """Inside a kernel: a record of `heads.segment`."""
    address = view_at(table, np.int64, (1,))[segment]
    return view_at(address, heads.segment, (1, heads.key_value)).at(layer, head)
