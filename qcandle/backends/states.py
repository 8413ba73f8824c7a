"""The order of a recurrent state's numbers on the host. It is the `cpu` device's own, and others convert to it."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod

import numpy as np
from numpy.typing import NDArray

from qcandle.graph.operations import StateSlot
from qcandle.integers import round_up
from qcandle.kernels import target
from qcandle.quant.format import GROUP


def piece(size: int, most: int | None = None) -> int:
    """Value dimensions that a unit keeps in registers."""
    return next(lanes for lanes in range(min(most or target.current().strip, size), 0, -1) if size % lanes == 0)


def room_for(slot: StateSlot) -> int:
    """In float32."""
    return int(prod(slot.shape[:-1]) * round_up(slot.shape[-1], GROUP))


def _elements(slot: StateSlot, room: NDArray[np.float32], widest: int | None) -> NDArray[np.float32]:
    """A view of a slot's room as (..., rows, strips, a strip's columns). Each strip of a matrix is stored whole.

    A convolution's last strip may have more columns than are left.
    """
    *heads, rows, columns = slot.shape
    strip = piece(columns, widest) if heads else GROUP
    shape = *heads, round_up(columns, strip) // strip, rows, strip
    return room[: prod(shape)].reshape(shape).swapaxes(-3, -2)


def _rooms(state: NDArray[np.float32], slots: Iterable[StateSlot]) -> Iterator[tuple[StateSlot, NDArray[np.float32]]]:
    for slot in slots:
        room, state = np.split(state, [room_for(slot)])
        yield slot, room


def joined(arrays: Mapping[StateSlot, NDArray[np.float32]]) -> NDArray[np.float32]:
    """A state, from an array in each slot's shape."""
    state = np.zeros(sum(map(room_for, arrays)), np.float32)
    for slot, room in _rooms(state, arrays):
        if room.size:
            strips = _elements(slot, room, None)
            padded = np.zeros((*slot.shape[:-1], prod(strips.shape[-2:])), np.float32)
            padded[..., : slot.shape[-1]] = arrays[slot]
            strips[:] = padded.reshape(strips.shape)
    return state


def taken_apart(
    state: NDArray[np.float32], slots: Iterable[StateSlot], widest: int | None = None
) -> dict[StateSlot, NDArray[np.float32]]:
    """The reverse, of a state from a CPU whose `Target.strip` is `widest`."""
    arrays = {}
    for slot, room in _rooms(state, slots):
        padded = _elements(slot, room, widest).reshape(*slot.shape[:-1], -1) if room.size else room.reshape(slot.shape)
        arrays[slot] = np.ascontiguousarray(padded[..., : slot.shape[-1]])
    return arrays
