"""What a text leaves behind: keys and values, in segments that never move, and any recurrent state.

Kernels find segments through a table, so a segment that has left every window is simply freed.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.fused import Attention
from qcandle.backends.interface import Settings
from qcandle.errors import InputError
from qcandle.graph.operations import Heads, MemorySlot, StateSlot
from qcandle.graph.values import Value
from qcandle.integers import ceil_div, round_up
from qcandle.kernels.arguments import Array, Integer
from qcandle.kernels.memory import View, view_at, zeros
from qcandle.kernels.vector import Vec
from qcandle.quant.format import GROUP

SEGMENT = 128  # positions. It fixes the order of attention's sums, so changing it changes the last bits of logits.

# How a kernel finds a text: its first new position, and the addresses of its table of segments and its state.
PLACE = np.dtype([("start", "i8"), ("table", "i8"), ("state", "i8")])
Place = Annotated[Any, Array(PLACE, 1)]


def head_layout(size: int, value_size: int, cache_type: str) -> np.dtype[np.void]:
    """One key-value head's part of a segment. Keys are transposed, so that a lane is a position.

    In Q8_0 a lane holds two neighbouring terms of its sum: dimensions of a key, or positions of a value.
    """
    if cache_type == "F16":
        return np.dtype([("keys", "f2", (size, SEGMENT)), ("values", "f2", (SEGMENT, value_size))])
    if size % 2:
        raise InputError(f"a {cache_type} cache needs heads of an even size, and this model's have {size}")
    codes = [("keys", "i1", (size // 2, SEGMENT, 2)), ("values", "i1", (SEGMENT // 2, value_size, 2))]
    return np.dtype([*codes, ("key_scales", "f4", (SEGMENT,)), ("value_scales", "f4", (SEGMENT,))])


def segments_in(positions: Any) -> Any:
    return ceil_div(positions, SEGMENT)


class _Window(NamedTuple):
    size: int | None
    chunked: bool

    def oldest_seen(self, position: int) -> int:
        if self.size is None:
            return 0
        return position // self.size * self.size if self.chunked else max(position - self.size + 1, 0)


@dataclass
class _Shelf:
    """The slots that are read through the same windows. They share segments, and so forget together."""

    windows: frozenset[_Window]
    segment_bytes: int = 0

    @property
    def forgets(self) -> bool:
        return all(window.size is not None for window in self.windows)

    def oldest_seen(self, position: int) -> int:
        return min(window.oldest_seen(position) for window in self.windows)

    def needed(self, length: int) -> range:
        """The segments that must be there for a text to go on from that length."""
        return range(self.oldest_seen(length) // SEGMENT, segments_in(length))


class SlotPlace(NamedTuple):
    """How a kernel finds a slot. The table of segments has a row for each `SEGMENT` positions."""

    shelf: Integer  # its column in the table
    shelves: Integer
    offset: Integer  # bytes into a segment


class Layout:
    """Where each slot is: within the segments of a shelf, or within the state."""

    def __init__(self, order: Sequence[Value], settings: Settings) -> None:
        """`order` has every value of a fused graph."""
        self.cache_type = settings.cache_type
        readers = defaultdict[MemorySlot, set[_Window]](set)
        for value in order:
            if isinstance(value, Attention):
                readers[value.slot].add(_Window(value.window or None, value.chunked))
        kinds = list(dict.fromkeys(map(frozenset, readers.values())))
        self.shelves = [_Shelf(windows) for windows in kinds]
        self.memories: dict[MemorySlot, SlotPlace] = {}
        for slot, windows in readers.items():
            index = kinds.index(frozenset(windows))
            shelf = self.shelves[index]
            self.memories[slot] = SlotPlace(index, len(kinds), shelf.segment_bytes)
            shelf.segment_bytes += slot.heads * head_layout(slot.size, slot.value_size, self.cache_type).itemsize

        self.offsets: dict[StateSlot, int] = {}  # in bytes
        self.state_bytes = 0
        for slot in dict.fromkeys(value.slot for value in order if hasattr(value, "slot")):
            if isinstance(slot, StateSlot):
                self.offsets[slot] = self.state_bytes
                self.state_bytes += 4 * prod(slot.shape[:-1]) * round_up(slot.shape[-1], GROUP)


class Cache:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.has_windows = any(shelf.forgets for shelf in layout.shelves)
        self.state = zeros(np.float32, layout.state_bytes // 4)
        self._segments: list[dict[int, NDArray[np.uint8]]] = [{} for _ in layout.shelves]  # each shelf's, by number
        self._set_table(np.zeros((0, len(layout.shelves)), np.int64))

    def _set_table(self, table: NDArray[np.int64]) -> None:
        """In one assignment, so that no interruption leaves the address of a freed table."""
        self._table = table, table.ctypes.data, self.state.ctypes.data

    def _add(self, shelf: int, number: int) -> NDArray[np.uint8]:
        if number >= len(self._table[0]):
            self._set_table(np.pad(self._table[0], [(0, number + 1), (0, 0)]))
        segment = zeros(np.uint8, self._layout.shelves[shelf].segment_bytes)
        self._table[0][number, shelf] = segment.ctypes.data
        self._segments[shelf][number] = segment
        return segment

    def place(self, start: int, tokens: int) -> tuple[int, ...]:
        """Make room for a step, and return its `PLACE`."""
        for shelf, segments in enumerate(self._segments):
            for number in range(start // SEGMENT, segments_in(start + tokens)):
                if number not in segments:
                    self._add(shelf, number)
        return start, *self._table[1:]

    def keep(self, lengths: Iterable[int]) -> None:
        lengths = list(lengths)
        for shelf, segments in zip(self._layout.shelves, self._segments, strict=True):
            if shelf.forgets:
                for number in set(segments).difference(*map(shelf.needed, lengths)):
                    del segments[number]

    def holds(self, length: int) -> bool:
        shelves = zip(self._layout.shelves, self._segments, strict=True)
        return all(number in segments for shelf, segments in shelves for number in shelf.needed(length))

    def copy(self) -> Self:
        twin = type(self)(self._layout)
        twin.state[:] = self.state
        for shelf, segments in enumerate(self._segments):
            for number, segment in segments.items():
                twin._add(shelf, number)[:] = segment
        return twin


def cached_head(place: View, segment: Vec, slot: SlotPlace, head: Vec, heads: Heads, cache_type: str) -> View:
    """Inside a kernel: a record of `head_layout`."""
    address = view_at(place.table[0], np.int64, (1,))[segment * slot.shelves + slot.shelf]
    return view_at(address + slot.offset, head_layout(heads.size, heads.value_size, cache_type), (1,)).at(head)


def cached_state(place: View, offset: Vec, *shape: int) -> View:
    """Inside a kernel: the slot at `offset`, as any number of float32 arrays of that shape."""
    return view_at(place.state[0] + offset, np.float32, (1, *shape))
