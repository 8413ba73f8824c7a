"""Inside a kernel: the scale and offset that suit a group of weights. Each lane fits a different row's group."""

from typing import NamedTuple

import numpy as np

from qcandle.kernels.control import Variable, loop
from qcandle.kernels.maths import fma, maximum, minimum
from qcandle.kernels.memory import View
from qcandle.kernels.vector import Operand, Vec, constant, where
from qcandle.quant.format import Quantized

_TRIALS = 40


class Group(NamedTuple):
    values: View  # (weights, lanes)
    costs: View  # the same shape: what each weight's squared error counts for
    size: int

    def zero(self) -> Variable:
        return Variable(constant(0, np.float32, self.values.shape[1]))


def ratio(top: Operand, bottom: Vec) -> Vec:
    """0 where `bottom` is, or is too small to divide by."""
    return where(abs(bottom) < 1e-37, 0.0, top / bottom)


def extremes(values: View, size: int) -> tuple[Vec, Vec, Vec]:
    """(the least, the greatest, the first of the largest magnitude)"""
    least, greatest, peak = (Variable(values[0, :]) for _ in range(3))
    for i in loop(1, size):
        x = values[i, :]
        least.value = minimum(x, least.value)
        greatest.value = maximum(x, greatest.value)
        peak.value = where(abs(x) > abs(peak.value), x, peak.value)
    return least.value, greatest.value, peak.value


def carry_error(values: View, carry: View, column: Vec, rounded: Vec) -> None:
    """Let the block's later columns make up for this one's rounding. `carry[i, j]` is column j's share of i's error."""
    error = rounded - values[column, :]
    for later in loop(column + 1, values.shape[0]):
        values[later, :] = fma(error, carry[column, later], values[later, :])


class Best:
    """The values that came with the lowest error so far, lane by lane."""

    def __init__(self, *first: Vec) -> None:
        self._error = Variable(constant(np.inf, np.float32, first[0].lanes))
        self._values = [Variable(value) for value in first]

    def offer(self, error: Vec, *values: Vec) -> None:
        is_better = error < self._error.value
        for kept, value in zip((self._error, *self._values), (error, *values), strict=True):
            kept.value = where(is_better, value, kept.value)

    @property
    def error(self) -> Vec:
        return self._error.value

    @property
    def values(self) -> list[Vec]:
        return [kept.value for kept in self._values]


def squared_error(format: Quantized, group: Group, scale: Vec, offset: Vec) -> Vec:
    error = group.zero()
    inverse = ratio(1.0, scale)
    for i in loop(group.size):
        shifted = group.values[i, :] + offset
        miss = fma(format.nearest(shifted * inverse), -scale, shifted)
        error.value = fma(miss * group.costs[i, :], miss, error.value)
    return error.value


def _least_squares(format: Quantized, group: Group, scale: Vec, offset: Vec, any_offset: bool) -> tuple[Vec, Vec, Vec]:
    """Round the weights with a trial scale and offset; return the (error, scale, offset) that suit those codes best.

    Errors leave out the weights' own sum of squares, which is the same for every trial.
    """
    sums = [group.zero() for _ in range(5)]
    inverse = ratio(1.0, scale)
    for i in loop(group.size):
        x = group.values[i, :]
        cost = group.costs[i, :]
        level = format.nearest((x + offset) * inverse)
        for running, term in zip(
            sums, (cost * level * level, cost * level * x, cost * level, cost * x, cost), strict=True
        ):
            running.value += term
    ll, lx, l1, x1, count = (running.value for running in sums)
    if format.has_offset:
        spread = count * ll - l1 * l1  # of the codes. With next to none, any offset fits, so the trial's stays.
        offset = where(spread > 1e-4 * count * ll, ratio(l1 * lx - ll * x1, spread), offset)
        offset = offset if any_offset else maximum(offset, 0.0)
    scale = ratio(lx + offset * l1, ll)
    return offset * (2.0 * x1 + offset * count) - scale * (lx + offset * l1), scale, offset


def fit(format: Quantized, group: Group, *, any_offset: bool) -> list[Vec]:
    """Try scales that put the outermost weights a little inside and outside the range of the codes."""
    least, greatest, peak = extremes(group.values, group.size)
    low, high = (end - format.zero for end in format.code_range)
    offset = group.zero().value
    if format.has_offset:
        offset = -least if any_offset else maximum(-least, 0.0)
    best = Best(ratio(greatest + offset, constant(high, np.float32)), offset)
    for trial in loop(_TRIALS):
        slack = (trial.astype(np.float32) - _TRIALS // 2) * (2 * format.search_reach / _TRIALS)
        if format.has_offset:  # every other trial gives the slack to the low end
            scale = (greatest + offset) / (high + slack)
            start = offset + scale * where(trial % 2 > 0, slack, 0.0)
        else:  # every fourth puts the peak at the shorter end
            scale = peak / (where(trial % 4 > 0, constant(low, np.float32), high) + slack)
            start = offset
        best.offer(*_least_squares(format, group, scale, start, any_offset))
    scale, offset = best.values
    best.offer(*_least_squares(format, group, scale, offset, any_offset))
    return best.values
