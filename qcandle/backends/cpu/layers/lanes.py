"""Inside a kernel: one head of a tile of rows, turned so that each lane is a row.

Attention's products then only broadcast the other side's numbers, from where they lie, and sum nothing across lanes.
"""

from collections.abc import Callable

import numpy as np

from qcandle.integers import round_up
from qcandle.kernels import target
from qcandle.kernels.control import loop
from qcandle.kernels.maths import fma, minimum
from qcandle.kernels.memory import CACHE_LINE, Int, View, local, span
from qcandle.kernels.packed import transpose_squares
from qcandle.kernels.vector import Vec, concatenate

TILE = 16  # rows
_SQUARE = 4  # the side of what is turned at once, since every CPU shuffles cheaply within four lanes
_AHEAD = 16  # rows. A head's columns lie too far apart for the CPU to fetch them unasked.


def _sums_in_registers() -> int:
    return 8 if target.current().lanes == TILE else 4


def _add_products(sums: View, factor: Callable[[int, Vec], Vec], vectors: View, count: Int) -> None:
    """sums[row] += factor(row, i) * vectors[i], for each i in turn."""
    for i in loop(count):
        vector = vectors[i, :]
        for row in range(sums.shape[0]):
            sums[row, :] = fma(vector, factor(row, i), sums[row, :])


class Turned:
    """(size, TILE) numbers on the stack, which has `room` for so many dimensions.

    Arrays begin at the head's first column. A few columns past its last are read, which `new_rows` allows.
    """

    def __init__(self, size: Int, room: int) -> None:
        self._size = size
        self._numbers = local(np.float32, round_up(room, _sums_in_registers()), TILE)

    def clear(self) -> None:
        for start in loop(0, self._size, _sums_in_registers()):
            for offset in range(_sums_in_registers()):
                self._numbers[start + offset, :] = 0.0

    def read(self, x: View, rows: View, factors: Vec | float = 1.0) -> None:
        """`rows` has a row of `x` for each lane."""
        for start in loop(0, self._size, _SQUARE):
            pieces = [x[rows[lane], span(start, _SQUARE)] for lane in range(TILE)]
            squares = [concatenate(pieces[offset::_SQUARE]) for offset in range(_SQUARE)]
            for offset, dimension in enumerate(transpose_squares(squares)):
                self._numbers[start + offset, :] = dimension * factors

    def write(self, out: View, rows: View, factors: Vec | float = 1.0) -> None:
        """Lanes of the same row must agree. Not a column too many is written: the next is another thread's."""
        in_squares = self._size // _SQUARE * _SQUARE
        for start in loop(0, in_squares, _SQUARE):
            squares = [self._numbers[start + offset, :] * factors for offset in range(_SQUARE)]
            for offset, turned in enumerate(transpose_squares(squares)):
                for square, piece in enumerate(turned.split(_SQUARE)):
                    out[rows[square * _SQUARE + offset], span(start, _SQUARE)] = piece
        for dimension in loop(in_squares, self._size):
            self._numbers[dimension, :] *= factors
            for lane in loop(TILE):
                out[rows[lane], dimension] = self._numbers[dimension, lane]

    def dot(self, x: View, count: Vec, out: View) -> None:
        """out[row] = x[row] @ self, for the first `count` rows."""
        together = _sums_in_registers()
        sums = local(np.float32, together, TILE)
        for start in loop(0, count, together):
            rows = [x[minimum(start + row, count - 1)] for row in range(together)]
            for column in loop(0, self._size, CACHE_LINE // x.dtype.itemsize):
                for row in range(together):
                    x.at(start + row + _AHEAD, column).prefetch()
            for row in range(together):
                sums[row, :] = 0.0
            _add_products(sums, lambda row, dimension: rows[row][dimension], self._numbers, self._size)
            for row in range(together):
                out[start + row, :] = sums[row, :]

    def mix(self, x: View, count: Vec, weights: View, fading: Vec | float = 1.0) -> None:
        """self = self * fading + x[:count].T @ weights[:count]"""
        together = _sums_in_registers()
        sums = local(np.float32, together, TILE)
        for start in loop(0, self._size, together):
            columns = x.skip(0, start)
            for offset in range(together):
                sums[offset, :] = self._numbers[start + offset, :] * fading
            _add_products(sums, lambda offset, row: columns[row, offset], weights, count)
            for offset in range(together):
                self._numbers[start + offset, :] = sums[offset, :]
