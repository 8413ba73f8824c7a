"""Attention to one segment of the cache, inside a kernel.

Each segment gets a fresh softmax, and a query's segments are merged in ascending order. Hidden keys add exact
zeros. So a query's result does not depend on which other queries are computed beside it.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from qcandle.backends.cpu.layers.cache_types import CACHE_TYPES
from qcandle.backends.segments import SEGMENT
from qcandle.kernels import target
from qcandle.kernels.control import loop, when
from qcandle.kernels.maths import exp, fma, largest, maximum, minimum, soft_cap, total
from qcandle.kernels.memory import Int, View, local, span
from qcandle.kernels.vector import Vec, concatenate, constant, where

MOST_ROWS = 6  # queries in a register tile
_HIDDEN = -1e30
_NO_PEAK = -1e29  # above _HIDDEN, so that a wholly hidden segment has no weight


class Query(NamedTuple):
    vector: View
    too_old: Vec  # it sees the keys after this one, counted from the segment's first,
    last_key: Vec  # up to this one
    partial: View


@cache
def partial_dtype(size: int) -> np.dtype[np.void]:
    """An unfinished softmax: the sums of exp(score - peak) * value, and of exp(score - peak)."""
    return np.dtype([("values", "f4", size), ("peak", "f4"), ("total", "f4"), ("padding", "f4", 14)])


def clear(partial: View) -> None:
    partial.values[:] = 0.0
    partial.peak[()] = _NO_PEAK
    partial.total[()] = 0.0


def _merge_totals(into: View, peak: Vec, weight: Vec) -> Vec:
    """Return the factors that bring the old values and the new to their common peak."""
    peaks = concatenate([into.peak[()], peak])
    into.peak[()] = largest(peaks)
    factors = exp(peaks - largest(peaks))
    into.total[()] = _blend(into.total[()], weight, factors)
    return factors


def _blend(old: Vec, new: Vec, factors: Vec) -> Vec:
    return fma(new, factors[1], old * factors[0])


def merge(into: View, other: View) -> None:
    factors = _merge_totals(into, other.peak[()], other.total[()])
    into.values[:] = _blend(into.values[:], other.values[:], factors)


def _spans(size: int, width: int) -> Iterator[span]:
    """A loop over the whole ones, and then the rest."""
    rest = size % width
    if size > rest:
        yield from (span(start, width) for start in loop(0, size - rest, width))
    if rest:
        yield span(size - rest, rest)


def attend_segment(
    query: Callable[[Int], Query], count: Vec, rows: int, cached: View, upcoming: View, cap: Vec | None, cache_type: str
) -> None:
    """Merge a segment into the partials of `count` queries, in a register tile of `rows`."""
    products = CACHE_TYPES[cache_type]
    value_size = cached.values.shape[1]
    width = target.current().strip
    tile = [query(minimum(row, count - 1)) for row in range(rows)]
    first = maximum(tile[0].too_old + 1, 0)  # no query of the tile sees a key outside these
    end = minimum(tile[-1].last_key + 1, SEGMENT)
    scores = local(np.float32, rows, SEGMENT)
    factors = local(np.float32, rows, 2)
    with when(first < end):
        for key in loop(first // width * width, end, width):
            sums = products.scores([q.vector for q in tile], cached, span(key, width))
            for row in range(rows):
                scores[row, span(key, width)] = sums[row]
        for index in loop(count):
            _, too_old, last_key, partial = query(index)
            key = constant(np.arange(SEGMENT), np.int32)
            is_seen = (key > too_old.astype(np.int32)) & (key <= last_key.astype(np.int32))
            seen = where(is_seen, scores[index, :] if cap is None else soft_cap(scores[index, :], cap), _HIDDEN)
            peak = maximum(_NO_PEAK, largest(seen))
            weights = exp(seen - peak)
            products.put_weights(scores[index], weights, cached)
            factors[index, :] = _merge_totals(partial, peak, total(weights))
        for columns in _spans(value_size, width):
            sums = products.mixed([scores[row] for row in range(rows)], cached, first, end, columns, upcoming)
            for row, (*_, partial) in enumerate(tile):
                with when(count > row):
                    partial.values[columns] = _blend(partial.values[columns], sums[row], factors[row, :])
