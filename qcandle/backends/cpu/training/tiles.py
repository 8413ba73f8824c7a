"""A register tile of the backward products: a few rows of `left`, times two registers of a panel's columns.

Beside quantized weights, x86 multiplies 16-bit integers, two terms at once. Both sides are then rounded to 13 bits,
with a scale for every `DEPTH` terms. That is 32 times as fine as the forward pass rounds its activations.
"""

from typing import Annotated, Any

import numpy as np

from qcandle.backends.cpu.products.activations import token_units, unit_tokens
from qcandle.backends.cpu.training.lowering import Paired
from qcandle.backends.cpu.training.step import TrainingStep
from qcandle.integers import ceil_div
from qcandle.kernels import target
from qcandle.kernels.arguments import Array, Rows
from qcandle.kernels.control import Variable, loop, when
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma, largest, maximum, minimum, nearest_integer
from qcandle.kernels.memory import View, local, span, zeros
from qcandle.kernels.pairs import add_pair_products
from qcandle.kernels.vector import Vec, constant
from qcandle.quant.format import GROUP

DEPTH = 128  # rows of a panel. One group of its columns fills half the first level of cache.
_LARGEST_CODE = 4095.0  # so that `DEPTH` products fit in 32 bits
_PAIRS = np.dtype([("pairs", "i4", DEPTH // 2), ("scale", "f4")])
PairedRows = Annotated[Any, Array(_PAIRS, 2)]  # (panels, rows)


def tile_height() -> int:
    return 8 if target.current().registers == 32 else 6


def pairs_are_faster() -> bool:
    return target.current().family == "x86_64"


def _magnitudes(x: Vec) -> Vec:
    """As integers, among which a NaN is largest."""
    return abs(x).view(np.int32)


def _least_peak() -> Vec:
    """So that zeros are not divided by zero."""
    return _magnitudes(constant(1e-30, np.float32, GROUP))


def new_pairs(rows: int, columns: int) -> PairedRows:
    spare = tile_height()  # a tile may reach past the last row
    return zeros(_PAIRS, ceil_div(columns, DEPTH), rows + spare)[:, :rows]


@kernel
def _pair(unit: Vec, /, x: Rows, out: PairedRows) -> None:
    for token in loop(*unit_tokens(unit, x.shape[0])):
        for panel in loop(out.shape[0]):
            terms = x[token].skip(panel * DEPTH)
            depth = minimum(DEPTH, x.shape[1] - panel * DEPTH)
            peaks = Variable(_least_peak())
            for term in loop(0, depth, GROUP):
                peaks.value = maximum(peaks.value, _magnitudes(terms[span(term, GROUP)]))
            peak = largest(peaks.value).view(np.float32)
            record = out[panel, token]
            record.scale[()] = peak * (1 / _LARGEST_CODE)
            for term in loop(0, depth, GROUP):
                codes = nearest_integer(terms[span(term, GROUP)] * (_LARGEST_CODE / peak))
                record.pairs[span(term // 2, GROUP // 2)] = codes.astype(np.int16).view(np.int32)


def pair(step: TrainingStep, value: Paired) -> None:
    step.plan.add("round gradients", (_pair(step[value.x], step[value]), token_units(step.rows_of(value))))


class FloatTiles:
    """Inside a kernel: one group of a panel's columns, and the `depth` terms of `left` that meet it."""

    def __init__(self, left: View, first_term: Vec, group: View, depth: Vec, transposed: bool) -> None:
        self._left = left.skip(first_term, 0) if transposed else left.skip(0, first_term)
        self._group = group
        self._depth = depth
        self._transposed = transposed

    def _factor(self, row: Vec, term: Vec) -> Vec:
        return self._left[term, row] if self._transposed else self._left[row, term]

    def product(self, first: Vec, last: Vec, columns: span) -> list[Vec]:
        """Of the rows from `first` on. `last` stands in for any after it."""
        rows = [minimum(first + offset, last) for offset in range(tile_height())]
        sums = [Variable(constant(0, np.float32, columns.lanes)) for _ in rows]
        for term in loop(self._depth):
            numbers = self._group[term, columns]
            for row, own in zip(rows, sums, strict=True):
                own.value = fma(numbers, self._factor(row, term), own.value)
        return [own.value for own in sums]


class PairTiles:
    """The same for rounded rows. Making it rounds the group, with a scale for each column."""

    def __init__(self, left: View, first_term: Vec, group: View, depth: Vec) -> None:
        self._left = left[first_term // DEPTH]
        self._steps = ceil_div(depth, 2)
        self._pairs = local(np.int32, DEPTH // 2, GROUP)
        self._scales = local(np.float32, GROUP)

        with when(depth % 2 > 0):  # the last term needs a partner
            group[depth, :] = 0.0
        peaks = Variable(_least_peak())
        for term in loop(depth):
            peaks.value = maximum(peaks.value, _magnitudes(group[term, :]))
        self._scales[:] = peaks.value.view(np.float32) * (1 / _LARGEST_CODE)
        factors = _LARGEST_CODE / peaks.value.view(np.float32)
        for step in loop(self._steps):
            low, high = (nearest_integer(group[2 * step + half, :] * factors) for half in range(2))
            self._pairs[step, :] = (low & 0xFFFF) | (high << 16)

    def product(self, first: Vec, _: Vec, columns: span) -> list[Vec]:
        rows = [self._left[first + offset] for offset in range(tile_height())]
        sums = [Variable(constant(0, np.int32, columns.lanes)) for _ in rows]
        for step in loop(self._steps):
            pairs = self._pairs[step, columns]
            for row, own in zip(rows, sums, strict=True):
                own.value = add_pair_products(own.value, pairs, row.pairs[step])
        scales = self._scales[columns]
        return [own.value.astype(np.float32) * scales * row.scale[()] for row, own in zip(rows, sums, strict=True)]
