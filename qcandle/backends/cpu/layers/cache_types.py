"""Inside a kernel: writing keys and values in each type of cache, and multiplying by them.

Both of attention's products have rows of factors on the left, which are queries or weights, and on the right the keys
or the values of a `cached` head, whose columns are lanes.
"""

from collections.abc import Iterator

import numpy as np

from qcandle.integers import ceil_div
from qcandle.kernels.control import loop
from qcandle.kernels.maths import any_lane, clip, fma, from_half, largest, maximum, nearest_integer, to_half
from qcandle.kernels.memory import Int, View, local, span
from qcandle.kernels.pairs import add_pair_products
from qcandle.kernels.vector import Vec, where

_LARGEST_HALF = 65504.0


def _tamed(key: Vec, value: Vec) -> list[Vec]:
    """A NaN goes into the key alone. A hidden position's value is still multiplied, by zero, so it must be finite."""
    is_nan = value.differs(value)
    key = where(any_lane(is_nan), np.nan, key)
    value = where(is_nan, 0.0, value)
    return [clip(x, -_LARGEST_HALF, _LARGEST_HALF) for x in (key, value)]


def _spilled(x: Vec) -> View:
    """So that a loop can take its lanes one by one."""
    lanes = local(x.dtype, x.lanes)
    lanes[:] = x
    return lanes


def _rows_of(right: View, first: Int, end: Int, columns: span, upcoming: View) -> Iterator[Vec]:
    """A loop down the columns, that fetches as much of `upcoming` as it reads. It may begin or end a row too far."""
    unroll = 1 if right.shape[0] % 2 else 2
    row_bytes = 2 * columns.lanes
    for start in loop(first // unroll * unroll, end, unroll):
        upcoming.prefetch(2 * columns.start * right.shape[0] + start * row_bytes, unroll * row_bytes, level=2)
        yield from (start + offset for offset in range(unroll))


def _zero_sums(dtype: type, rows: int, lanes: int) -> View:
    sums = local(dtype, rows, lanes)
    for row in range(rows):
        sums[row, :] = 0
    return sums


class Halves:
    """Float16, widened as it is read. Factors stay float32."""

    def put(self, cached: View, index: Vec, key: Vec, value: Vec) -> None:
        key, value = map(to_half, _tamed(key, value))
        cached.values[index, :] = value
        column = _spilled(key)
        for dimension in loop(key.lanes):
            cached.keys[dimension, index] = column[dimension]

    def put_query(self, row: View, query: Vec) -> None:
        row[span(0, query.lanes)] = query

    def put_weights(self, row: View, weights: Vec, cached: View) -> None:
        row[:] = weights

    def scores(self, queries: list[View], cached: View, keys: span) -> list[Vec]:
        return self._multiply(queries, cached.keys, 0, cached.keys.shape[0], keys, cached.values)

    def mixed(
        self, weights: list[View], cached: View, first: Vec, end: Vec, columns: span, upcoming: View
    ) -> list[Vec]:
        return self._multiply(weights, cached.values, first, end, columns, upcoming.keys)

    def _multiply(
        self, left: list[View], right: View, first: Int, end: Int, columns: span, upcoming: View
    ) -> list[Vec]:
        """For each row of `left`, the sum over i of row[i] * right[i, columns]."""
        sums = _zero_sums(np.float32, len(left), columns.lanes)
        for i in _rows_of(right, first, end, columns, upcoming):
            widened = from_half(right[i, columns])
            for row, factors in enumerate(left):
                sums[row, :] = fma(widened, factors[i], sums[row, :])
        return [sums[row, :] for row in range(len(left))]


def _rounded(x: Vec, most: int) -> tuple[Vec, Vec]:
    """Whole numbers up to `most`, and their scale, which is a NaN if any lane is."""
    magnitudes = abs(x).view(np.int32)  # as an integer, a NaN is largest
    power_of_two = 1 << (x.lanes - 1).bit_length()
    peak = maximum(1e-15, largest(magnitudes[np.arange(power_of_two) % x.lanes]).view(np.float32))
    return nearest_integer(x * (float(most) / peak)), peak * (1 / most)


def _spread(x: Vec) -> Vec:
    """The Walsh-Hadamard transform, of runs as long as the largest power of two that divides the lanes.

    It keeps dot products, and shares a key's few huge dimensions among the others, which rounding would otherwise lose.
    """
    lane = np.arange(x.lanes)
    run = 1
    while x.lanes % (2 * run) == 0:
        x = fma(x, np.where(lane & run, -1.0, 1.0), x[lane ^ run])
        run *= 2
    return x * run**-0.5


class Bytes:
    """Int8, with a scale for each position. Factors are rounded to int16, so that one instruction takes two terms.

    A row of factors is their pairs, each in the place of a float32, and then their scale.
    """

    def put(self, cached: View, index: Vec, key: Vec, value: Vec) -> None:
        key, value = _tamed(key, value)
        codes, cached.key_scales[index] = _rounded(_spread(key), 127)
        column = _spilled(codes.astype(np.int8))
        for pair in loop(key.lanes // 2):
            cached.keys[pair, index, :] = column[span(2 * pair, 2)]
        codes, cached.value_scales[index] = _rounded(value, 127)
        row = _spilled(codes.astype(np.int8))
        for dimension in loop(value.lanes):  # byte by byte, since another thread may have the pair's other position
            cached.values[index // 2, dimension, index % 2] = row[dimension]

    def put_query(self, row: View, query: Vec) -> None:
        self._put_factors(row, _spread(query))

    def put_weights(self, row: View, weights: Vec, cached: View) -> None:
        self._put_factors(row, weights * cached.value_scales[:])

    def _put_factors(self, row: View, factors: Vec) -> None:
        fits_a_sum = np.iinfo(np.int32).max // (127 * factors.lanes)
        codes, row[factors.lanes // 2] = _rounded(factors, min(np.iinfo(np.int16).max, fits_a_sum))
        row[span(0, factors.lanes // 2)] = codes.astype(np.int16).view(np.float32)

    def scores(self, queries: list[View], cached: View, keys: span) -> list[Vec]:
        for scales in (cached.key_scales, cached.value_scales):
            scales.prefetch(4 * keys.start, 4 * keys.lanes)
        sums = self._multiply(queries, cached.keys, 0, cached.keys.shape[0], keys, cached.values)
        return [row * cached.key_scales[keys] for row in sums]

    def mixed(
        self, weights: list[View], cached: View, first: Vec, end: Vec, columns: span, upcoming: View
    ) -> list[Vec]:
        return self._multiply(weights, cached.values, first // 2, ceil_div(end, 2), columns, upcoming.keys)

    def _multiply(
        self, left: list[View], right: View, first: Int, end: Int, columns: span, upcoming: View
    ) -> list[Vec]:
        """As for `Halves`, with `first` and `end` in pairs."""
        sums = _zero_sums(np.int32, len(left), columns.lanes)
        for i in _rows_of(right, first, end, columns, upcoming):
            pairs = right.at(i, columns.start).run(2 * columns.lanes).astype(np.int16).view(np.int32)
            for row, factors in enumerate(left):
                sums[row, :] = add_pair_products(sums[row, :], pairs, factors[i].view(np.int32))
        return [sums[row, :].astype(np.float32) * factors[right.shape[0]] for row, factors in enumerate(left)]


CACHE_TYPES: dict[str, Halves | Bytes] = {"F16": Halves(), "Q8_0": Bytes()}
