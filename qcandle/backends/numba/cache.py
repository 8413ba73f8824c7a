"""What a text leaves behind, in float64."""

import copy
from collections.abc import Sequence
from math import prod
from typing import Self

import numpy as np

from qcandle.backends.numba.compiling import Floats
from qcandle.graph.operations import MemorySlot, StateSlot


class Cache:
    def __init__(self, state_slots: Sequence[StateSlot]) -> None:
        self._memories: dict[MemorySlot, Floats] = {}  # (keys and values, room for positions, heads, size)
        self._places: dict[StateSlot, slice] = {}
        end = 0
        for slot in state_slots:
            self._places[slot] = slice(end, end + prod(slot.shape))
            end += prod(slot.shape)
        self.state = np.zeros(end)

    def remember(self, slot: MemorySlot, start: int, keys: Floats, values: Floats) -> tuple[Floats, Floats]:
        """Write from position `start` on, and return all keys and values up to the last of these."""
        end = start + len(keys)
        memory = self._memories.get(slot)
        if memory is None or memory.shape[1] < end:
            larger = np.empty((2, 2 * end, slot.heads, slot.size))
            if memory is not None:
                larger[:, :start] = memory[:, :start]
            memory = self._memories[slot] = larger
        memory[0, start:end] = keys
        memory[1, start:end] = values
        return memory[0, :end], memory[1, :end]

    def state_of(self, slot: StateSlot) -> Floats:
        return self.state[self._places[slot]].reshape(slot.shape)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._memories = {slot: memory.copy() for slot, memory in self._memories.items()}
        twin.state = self.state.copy()
        return twin
