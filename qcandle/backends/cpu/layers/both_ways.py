"""An encoder's attention. A text is whole within its step, so its keys and values are read where they are.

A lane is a query, so keys and values are only broadcast, and the softmax sums nothing across lanes. Tiles of queries
and blocks of keys are counted from their text's start, which is why a text's neighbours change no bit of its result.
"""

from collections.abc import Callable
from math import log
from typing import NamedTuple

import numpy as np

from qcandle.backends.cpu.step import Step
from qcandle.graph.operations import AttendBothWays
from qcandle.integers import ceil_div, round_up
from qcandle.kernels import target
from qcandle.kernels.arguments import Indices, Integer, Real, Rows
from qcandle.kernels.control import Variable, loop, when
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma, maximum, minimum, small_power_of_two
from qcandle.kernels.memory import Int, View, local, span
from qcandle.kernels.packed import transpose_squares
from qcandle.kernels.vector import Vec, constant, where

_QUERIES = 16  # in a tile. Rows have as many spare columns, so a square of a head may be read past its end.
_KEYS = 64  # in a block, which has one update of the softmax's peak
_AHEAD = 40  # rows. A head's columns lie too far apart for the CPU to fetch them unasked.
_HIDDEN = -1e30
_NO_PEAK = -1e29  # above _HIDDEN, so that a wholly hidden block has next to no weight


class _Texts(NamedTuple):
    queries: Rows
    keys: Rows
    values: Rows
    firsts: Indices  # for each row, the first of its text,
    ends: Indices  # and the one after the last
    scale: Real  # gives scores in powers of 2
    reach: Integer | None
    group: Integer  # query heads that share one key-value head


def _sums_in_registers() -> int:
    return 8 if target.current().lanes == _QUERIES else 4


def _add_products(sums: View, factor: Callable[[int, Vec], Vec], vectors: View, count: Int) -> None:
    """sums[row] += factor(row, i) * vectors[i], for each i in turn."""
    for i in loop(count):
        vector = vectors[i, :]
        for row in range(sums.shape[0]):
            sums[row, :] = fma(vector, factor(row, i), sums[row, :])


class _Tile:
    """Inside a kernel: one head of the queries from row `first` on, and their softmax so far."""

    def __init__(self, texts: _Texts, first: Vec, head: Vec, size: int) -> None:
        self._texts = texts
        self._first = first
        self._size = size
        self._own = head * size
        self._shared = head // texts.group * size
        self._last = texts.ends[first] - 1
        room = round_up(size, _QUERIES)
        self._queries = local(np.float32, room, _QUERIES)
        self._mixed = local(np.float32, room, _QUERIES)
        self._weights = local(np.float32, _KEYS, _QUERIES)
        self._peak = Variable(constant(_NO_PEAK, np.float32, _QUERIES))
        self._total = Variable(constant(0, np.float32, _QUERIES))

        for start in loop(0, room, _QUERIES):
            columns = span(self._own + start, _QUERIES)
            square = [texts.queries[minimum(first + query, self._last), columns] for query in range(_QUERIES)]
            for offset, dimension in enumerate(transpose_squares(square)):
                self._queries[start + offset, :] = dimension * texts.scale
                self._mixed[start + offset, :] = 0.0

    def _score(self, first_key: Vec, count: Vec) -> None:
        together = _sums_in_registers()
        sums = local(np.float32, together, _QUERIES)
        for start in loop(0, count, together):
            rows = [minimum(first_key + start + key, self._last) for key in range(together)]
            keys = [self._texts.keys[row].skip(self._shared) for row in rows]
            for key in range(together):
                sums[key, :] = 0.0
            _add_products(sums, lambda key, dimension: keys[key][dimension], self._queries, self._size)
            for key in range(together):
                self._weights[start + key, :] = sums[key, :]

    def _weigh(self, first_key: Vec, count: Vec) -> Vec:
        """Turn the scores into weights. Return the factors that bring the earlier blocks to the new peaks."""
        old_peak = self._peak.value
        for key in loop(count):
            if (reach := self._texts.reach) is not None:
                distances = constant(np.arange(_QUERIES), np.int32) + (self._first - first_key - key).astype(np.int32)
                self._weights[key, :] = where(abs(distances) > reach.astype(np.int32), _HIDDEN, self._weights[key, :])
            self._peak.value = maximum(self._peak.value, self._weights[key, :])
        fading = small_power_of_two(old_peak - self._peak.value)
        self._total.value *= fading
        for key in loop(count):
            self._weights[key, :] = weights = small_power_of_two(self._weights[key, :] - self._peak.value)
            self._total.value += weights
        return fading

    def add_block(self, first_key: Vec, count: Vec) -> None:
        self._score(first_key, count)
        fading = self._weigh(first_key, count)
        together = _sums_in_registers()
        sums = local(np.float32, together, _QUERIES)
        for start in loop(0, self._size, together):
            values = self._texts.values.skip(first_key, self._shared + start)
            for offset in range(together):
                sums[offset, :] = self._mixed[start + offset, :] * fading
            _add_products(sums, lambda offset, key: values[key, offset], self._weights, count)
            for offset in range(together):
                self._mixed[start + offset, :] = sums[offset, :]

    def write(self, out: View) -> None:
        factors = 1.0 / self._total.value
        results = local(np.float32, _QUERIES, self._mixed.shape[0])
        for start in loop(0, self._size, _QUERIES):
            square = [self._mixed[start + offset, :] * factors for offset in range(_QUERIES)]
            for query, dimensions in enumerate(transpose_squares(square)):
                results[query, span(start, _QUERIES)] = dimensions
        for row in loop(self._first, minimum(self._first + _QUERIES, self._last + 1)):
            out[row, span(self._own, self._size)] = results[row - self._first, span(0, self._size)]


@kernel
def _attend(unit: Vec, /, texts: _Texts, out: Rows, *, size: int) -> None:
    """A unit is one head of the tiles that start within `_QUERIES` rows."""
    stretches = ceil_div(out.shape[0], _QUERIES)
    head = unit // stretches
    stretch = unit % stretches * _QUERIES
    for row in loop(stretch, minimum(stretch + _QUERIES, out.shape[0])):
        for own in (texts.queries, out):
            own.at(row + _AHEAD, head * size).prefetch(size=4 * size)
        for shared in (texts.keys, texts.values):
            shared.at(row + _AHEAD, head // texts.group * size).prefetch(size=4 * size)
        first, end = texts.firsts[row], texts.ends[row]
        with when(((row - first) % _QUERIES).equals(0) & (row < end)):
            if texts.reach is not None:
                first = maximum(first, row - texts.reach)
                end = minimum(end, row + _QUERIES + texts.reach)
            tile = _Tile(texts, row, head, size)
            for key in loop(first, end, _KEYS):
                tile.add_block(key, minimum(_KEYS, end - key))
            tile.write(out)


def attend(step: Step, value: AttendBothWays) -> None:
    tokens = step.inputs.tokens
    inputs = step[value.queries], step[value.keys], step[value.values]
    texts = _Texts(
        *inputs, step.inputs.text_firsts, step.inputs.text_ends, value.scale / log(2), value.reach, value.heads.group
    )
    units = ceil_div(tokens, _QUERIES) * value.heads.query
    step.plan.add(
        "attention", (_attend(texts, step[value], size=value.heads.size), units), cost=2 * value.width * tokens**2
    )
