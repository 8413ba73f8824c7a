"""Inside a kernel: the points, signs and scales of a format with a grid. Each lane is one row's block."""

from collections.abc import Callable

import numpy as np

from qcandle.kernels.control import Variable, loop
from qcandle.kernels.maths import clip, fma, maximum, minimum, rounded
from qcandle.kernels.memory import Int, View, local
from qcandle.kernels.tables import in_memory
from qcandle.kernels.vector import Vec, constant, where
from qcandle.quant.block import BlockWriter
from qcandle.quant.formats.grids import Signed
from qcandle.tensor.fitting import Best, carry_error, extremes, ratio

_OCTET = 8
_LAST_MULTIPLE = 15
# Trial scales put a group's largest weight from a little beyond the grid's last value to well inside it.
_TRIALS = 4
_LEAST_STRETCH = 0.85
_MOST_STRETCH = 1.3


class GridSearch:
    """Every point is tried. Its error is the sum of its two halves', and the few possible halves are tabled."""

    def __init__(self, format: Signed, values: View, costs: View, carry: View | None) -> None:
        self._format = format
        self._values = values
        self._costs = costs
        self._carry = carry
        self._lanes = lanes = values.shape[1]
        levels, ranks = format.grid
        self._levels: list[float] = levels.astype(float).tolist()
        self._count = len(ranks)
        half = format.point_size // 2
        digits = len(levels) ** np.arange(half)[::-1]
        self._halves = in_memory((ranks.reshape(-1, half) @ digits).astype(np.uint8))  # two for each point
        self._errors_of_halves = local(np.float32, 2, len(levels) ** half, lanes)
        self._magnitudes = local(np.float32, format.columns, lanes)
        self._signs = local(np.int32, format.columns // _OCTET, lanes)
        self._points = local(np.int32, format.columns // format.point_size, lanes)

    def _take_signs(self, octet: Int) -> None:
        """Where an even number must be negative, the cheapest weight gets the wrong sign and a negative magnitude."""
        xs = [self._values[octet * _OCTET + i, :] for i in range(_OCTET)]
        negatives = [x < 0.0 for x in xs]
        if self._format.sign_bits(0).width < _OCTET:
            cheapest = Best(constant(0, np.int32, self._lanes))
            is_odd = negatives[0] ^ negatives[0]
            for i, x in enumerate(xs):
                cheapest.offer(abs(x) * self._costs[octet * _OCTET + i, :], constant(i, np.int32, self._lanes))
                is_odd ^= negatives[i]
            negatives = [negative ^ (is_odd & cheapest.values[0].equals(i)) for i, negative in enumerate(negatives)]
        signs = constant(0, np.int32, self._lanes)
        for i, (x, negative) in enumerate(zip(xs, negatives, strict=True)):
            self._magnitudes[octet * _OCTET + i, :] = where(negative, -x, x)
            signs = where(negative, signs | (1 << i), signs)
        self._signs[octet, :] = signs

    def _nearest(self, point: Vec, scale: Vec) -> list[Vec]:
        """Note the best point of the grid in this place, and return its values."""
        size = self._format.point_size
        for side in loop(2):
            errors: list[Vec] = []
            for i in range(size // 2):
                column = point * size + side * (size // 2) + i
                misses = [fma(scale, -level, self._magnitudes[column, :]) for level in self._levels]
                own = [miss * miss * self._costs[column, :] for miss in misses]
                errors = [before + error for before in errors for error in own] or own
            for half, error in enumerate(errors):
                self._errors_of_halves[side, half, :] = error

        # Positive floats are ordered as their bits are, and the lowest bits can hold the point's index.
        best = Variable(constant(np.iinfo(np.int32).max, np.int32, self._lanes))
        for index in loop(self._count):
            first, second = (self._halves[2 * index + side].astype(np.int64) for side in range(2))
            error = self._errors_of_halves[0, first, :] + self._errors_of_halves[1, second, :]
            best.value = minimum(best.value, (error.view(np.int32) & -self._count) | index.astype(np.int32))
        self._points[point, :] = chosen = best.value & (self._count - 1)
        return [self._level(rank) for rank in self._format.ranks_of(chosen)]

    def _level(self, rank: Vec) -> Vec:
        level = constant(self._levels[0], np.float32, self._lanes)
        for index, other in enumerate(self._levels[1:], 1):
            level = where(rank.equals(index), other, level)
        return level

    def _sums(self, group: Vec, scale: Vec) -> tuple[Vec, Vec]:
        """With the points that suit this scale: the weighted sums of level * weight, and of level * level."""
        size = self._format.point_size
        products, squares = (Variable(constant(0, np.float32, self._lanes)) for _ in range(2))
        for point in loop(group * (self._format.group // size), (group + 1) * (self._format.group // size)):
            for i, level in enumerate(self._nearest(point, scale)):
                weighted = level * self._costs[point * size + i, :]
                products.value = fma(weighted, self._magnitudes[point * size + i, :], products.value)
                squares.value = fma(weighted, level, squares.value)
        return products.value, squares.value

    def _octets(self, group: Vec) -> tuple[Vec, Vec]:
        return group * (self._format.group // _OCTET), (group + 1) * (self._format.group // _OCTET)

    def _free_scale(self, group: Vec) -> Vec:
        """Errors leave out the weights' own sum of squares, which is the same for every trial."""
        for octet in loop(*self._octets(group)):
            self._take_signs(octet)
        peak = abs(extremes(self._values.skip(group * self._format.group), self._format.group)[2])
        scale = Variable(peak * (_LEAST_STRETCH / self._levels[-1]))
        best = Best(scale.value)
        for _ in loop(_TRIALS):
            products, squares = self._sums(group, scale.value)
            fitted = maximum(ratio(products, squares), 0.0)
            best.offer(-fitted * products, fitted)
            scale.value *= (_MOST_STRETCH / _LEAST_STRETCH) ** (1 / (_TRIALS - 1))
        return best.values[0]

    def _multiple(self, group: Vec, free: Vec, step: Vec) -> Vec:
        """The better n of the two whose scales, (2n + 1) * step, lie around the free one."""
        below = clip(rounded(ratio(free, step) * 0.5 - 1.0), 0, _LAST_MULTIPLE - 1)
        best = Best(below)
        for trial in loop(2):
            multiple = below + trial.astype(np.float32)
            scale = fma(multiple, 2.0, 1.0) * step
            products, squares = self._sums(group, scale)
            best.offer(scale * (scale * squares - 2.0 * products), multiple)
        return best.values[0]

    def _round_group(self, group: Vec, scale: Vec) -> None:
        size = self._format.point_size
        levels = local(np.float32, _OCTET, self._lanes)
        for octet in loop(*self._octets(group)):
            if self._carry is not None:
                self._take_signs(octet)
            for point in loop(_OCTET // size):
                for i, level in enumerate(self._nearest(octet * (_OCTET // size) + point, scale)):
                    levels[point * size + i, :] = level * scale
            if self._carry is not None:
                for place in loop(_OCTET):
                    is_negative = ((self._signs[octet, :] >> place.astype(np.int32)) & 1).differs(0)
                    weight = where(is_negative, -levels[place, :], levels[place, :])
                    carry_error(self._values, self._carry, octet * _OCTET + place, weight)

    def write(self, out: BlockWriter, store: Callable[[str, Vec], Vec]) -> None:
        """`store` writes a float, and returns it as it will be read back."""
        format = self._format
        groups = format.columns // format.group
        scales = local(np.float32, groups, self._lanes)  # each becomes its multiple
        for group in loop(groups):
            scales[group, :] = self._free_scale(group)
        step = store("d", extremes(scales, groups)[1] / ((2 * _LAST_MULTIPLE + 1) * format.unit)) * format.unit
        for group in loop(groups):
            free = scales[group, :] if self._carry is None else self._free_scale(group)  # it has changed since
            scales[group, :] = multiple = self._multiple(group, free, step)
            self._round_group(group, fma(multiple, 2.0, 1.0) * step)

        for index in range(groups):
            out.put_number(scales[index, :].astype(np.int32), format.scale_bits(index))
        for index in range(format.columns // _OCTET):
            out.put_number(self._signs[index, :], format.sign_bits(index))
        for index in range(format.columns // format.point_size):
            out.put_number(self._points[index, :], *format.point_bits(index))
