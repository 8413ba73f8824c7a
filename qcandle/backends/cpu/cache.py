"""What a text leaves behind: keys and values, in float16 segments that never move, and any recurrent state."""

import copy
from collections.abc import Iterable
from math import prod
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.interface import Settings
from qcandle.graph.operations import Heads, MemorySlot, StateSlot
from qcandle.graph.values import Value
from qcandle.integers import ceil_div, round_up
from qcandle.kernels.arguments import Array
from qcandle.kernels.memory import View, view_at, zeros
from qcandle.kernels.vector import Vec
from qcandle.quant.format import GROUP

SEGMENT = 128  # positions. It fixes the order of attention's sums, so changing it changes the last bits of logits.

# How a kernel finds a text: its first new position, and the addresses of its table of segments and its state.
PLACE = np.dtype([("start", "i8"), ("table", "i8"), ("state", "i8")])
Place = Annotated[Any, Array(PLACE, 1)]


def head_layout(size: int, value_size: int) -> np.dtype[np.void]:
    """One key-value head's part of a segment. Keys are transposed, so that a lane is a position."""
    return np.dtype([("keys", "f2", (size, SEGMENT)), ("values", "f2", (SEGMENT, value_size))])


def segments_in(positions: Any) -> Any:
    return ceil_div(positions, SEGMENT)


class Layout:
    """Where each slot is, in bytes: within every segment, or within the state."""

    def __init__(self, order: Iterable[Value], settings: Settings) -> None:
        """`order` has every value of a fused graph."""
        self.offsets: dict[MemorySlot | StateSlot, int] = {}
        self.segment_bytes = 0
        self.state_bytes = 0
        for slot in dict.fromkeys(value.slot for value in order if hasattr(value, "slot")):
            if isinstance(slot, MemorySlot):
                self.offsets[slot] = self.segment_bytes
                self.segment_bytes += slot.heads * head_layout(slot.size, slot.value_size).itemsize
            else:
                self.offsets[slot] = self.state_bytes
                self.state_bytes += 4 * prod(slot.shape[:-1]) * round_up(slot.shape[-1], GROUP)


class Cache:
    def __init__(self, layout: Layout) -> None:
        self._segment_bytes = layout.segment_bytes
        self.state = zeros(np.float32, layout.state_bytes // 4)
        self._set_segments([])

    def _set_segments(self, segments: list[NDArray[np.uint8]]) -> None:
        self._table = np.array([segment.ctypes.data for segment in segments], np.int64)
        self._addresses = self._table.ctypes.data, self.state.ctypes.data
        self._segments = segments

    def place(self, start: int, tokens: int) -> tuple[int, ...]:
        """Make room for a step, and return its `PLACE`."""
        if (missing := segments_in(start + tokens) - len(self._segments)) > 0:
            self._set_segments(self._segments + [zeros(np.uint8, self._segment_bytes) for _ in range(missing)])
        return start, *self._addresses

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.state = _copied(self.state)
        twin._set_segments([_copied(segment) for segment in self._segments])
        return twin


def _copied(array: NDArray[Any]) -> NDArray[Any]:
    twin = zeros(array.dtype, *array.shape)
    twin[:] = array
    return twin


def cached_head(place: View, segment: Vec, offset: Vec, head: Vec, heads: Heads) -> View:
    """Inside a kernel: a record of `head_layout`, in the slot at `offset`."""
    address = view_at(place.table[0], np.int64, (1,))[segment]
    return view_at(address + offset, head_layout(heads.size, heads.value_size), (1,)).at(head)


def cached_state(place: View, offset: Vec, *shape: int) -> View:
    """Inside a kernel: the slot at `offset`, as any number of float32 arrays of that shape."""
    return view_at(place.state[0] + offset, np.float32, (1, *shape))
