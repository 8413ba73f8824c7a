"""Inside a kernel: which queries and keys see each other, a tile of one side and a block of the other at a time.

Tiles are counted from their text's start, which is why a text's neighbours change no bit of its results.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qcandle.backends.cpu.layers.lanes import TILE
from qcandle.integers import ceil_div
from qcandle.kernels.arguments import Indices, Integer
from qcandle.kernels.control import loop, when
from qcandle.kernels.maths import maximum, minimum
from qcandle.kernels.memory import View, local
from qcandle.kernels.vector import Vec

BLOCK = 32  # rows, few enough that all the products of a block work in the first level of cache


class Sight(NamedTuple):
    """A query sees the keys up to its own that are in its text, its window and its chunk."""

    firsts: Indices
    ends: Indices
    window: Integer
    chunk: Integer

    def _chunk_start(self, row: Vec) -> Vec:
        return row - (row - self.firsts[row]) % self.chunk

    def keys_of(self, query: Vec) -> tuple[Vec, Vec]:
        """The first that it sees, and the one after the last."""
        return maximum(self._chunk_start(query), query - self.window + 1), query + 1

    def queries_of(self, key: Vec) -> tuple[Vec, Vec]:
        """The first that sees it, and the one after the last."""
        end = minimum(self._chunk_start(key) + self.chunk, key + self.window)
        return key, minimum(end, self.ends[key])


class Tile:
    """The queries, or the keys, from row `first` on. Lanes past their text's end repeat its last row."""

    def __init__(self, sight: Sight, first: Vec, *, of_keys: bool) -> None:
        self.rows = local(np.int64, TILE)
        self._firsts = local(np.int32, TILE)  # of the other side's rows that each lane meets
        self._ends = local(np.int32, TILE)
        for lane in loop(TILE):
            row = minimum(first + lane, sight.ends[first] - 1)
            self.rows[lane] = row
            self._firsts[lane], self._ends[lane] = sight.queries_of(row) if of_keys else sight.keys_of(row)

    def blocks(self) -> Iterator[tuple[Vec, Vec]]:
        """A loop over the other side's rows that any lane meets: each block's first, and how many it has."""
        end = self._ends[TILE - 1].astype(np.int64)
        for first in loop(self._firsts[0], end, BLOCK):
            yield first, minimum(BLOCK, end - first)

    def meets(self, row: Vec) -> Vec:
        """For each lane."""
        row = row.astype(np.int32)
        return (row >= self._firsts[:]) & (row < self._ends[:])

    def gather(self, x: View, *column: Vec) -> Vec:
        """Each lane's number in a vector, or in a column of a matrix."""
        numbers = local(np.float32, TILE)
        for lane in loop(TILE):
            numbers[lane] = x[(self.rows[lane], *column)]
        return numbers[:]

    def scatter(self, out: View, column: Vec, values: Vec) -> None:
        numbers = local(np.float32, TILE)
        numbers[:] = values
        for lane in loop(TILE):
            out[self.rows[lane], column] = numbers[lane]


def tile_units(tokens: int, heads: int) -> int:
    return heads * ceil_div(tokens, TILE)


def unit_tiles(unit: Vec, sight: Sight, *, of_keys: bool = False) -> Iterator[tuple[Vec, Tile]]:
    """A loop over a unit's work, which is one head of the tiles that start within `TILE` rows."""
    tokens = sight.firsts.shape[0]
    stretches = ceil_div(tokens, TILE)
    stretch = unit % stretches * TILE
    for row in loop(stretch, minimum(stretch + TILE, tokens)):
        with when(((row - sight.firsts[row]) % TILE).equals(0)):
            yield unit // stretches, Tile(sight, row, of_keys=of_keys)
