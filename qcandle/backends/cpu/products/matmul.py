"""Products as jobs: how they are cut into units, and what becomes of their totals while those are still in cache."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.counts import Count, RowRange
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Activations, Forms, put_group, without_padding
from qcandle.backends.cpu.products.matrix import Matrix
from qcandle.backends.cpu.products.narrow import multiply_narrow
from qcandle.backends.cpu.products.product import BAND, Tiling, product
from qcandle.integers import ceil_div, round_up
from qcandle.kernels import maths
from qcandle.kernels.arguments import Array, Integer, Real, Rows, Vector
from qcandle.kernels.control import Variable, loop, when
from qcandle.kernels.kernel import Subroutine, Task, kernel
from qcandle.kernels.memory import View, local, span
from qcandle.kernels.vector import Vec

# A run is some neighbouring tokens, and the expert that they go to. A unit of work is one band for one run.
RUN = np.dtype([("expert", "i8"), ("first", "i8"), ("count", "i8")])
LONGEST_RUN = 264  # so that its activations stay in the second level of cache
WHOLE_TILES = 12  # a multiple of every register tile that a long run is cut into
_FEW = 3

RunTable = Annotated[Any, Array(RUN, 1)]
Functions = tuple[str, str | None]  # of a gate, and of what it multiplies


class Runs(NamedTuple):
    table: NDArray[np.void]
    longest: int
    tokens: Count  # of them all
    used: Count  # records of the table. Some of them may be empty.

    @classmethod
    def even(cls, room: int, tokens: Count | None = None) -> "Runs":
        """Of all the tokens that there is room for, or else to be cut again whenever `tokens` changes."""
        tokens = Count(lambda: room) if tokens is None else tokens
        used = tokens.map(lambda count: ceil_div(count, LONGEST_RUN))
        runs = cls(np.zeros(ceil_div(room, LONGEST_RUN), RUN), room, tokens, used)
        runs.cut_evenly()
        return runs

    def cut_evenly(self) -> None:
        tokens = int(self.tokens)
        used = int(self.used)
        for index in range(used):
            length = round_up(ceil_div(tokens, used), WHOLE_TILES)
            first = min(index * length, tokens)
            self.table[index] = 0, first, min(length, tokens - first)


class Epilogue(NamedTuple):
    """What is done to each total, in this order. Any part may be None."""

    gain: Vector | None = None  # a factor for each expert
    bias: Vector | None = None  # whole bands for each expert
    reduced: Rows | None = None  # (tokens, rank): the activations times a low-rank update's `a`
    # Its `b`, as (bands, rank, BAND) floats, or with two ranks' bfloat16 in each word.
    update: Annotated[Any, Array(np.float32, 3), Array(np.uint32, 3)] | None = None


class Affine(NamedTuple):
    matrix: Matrix
    epilogue: Epilogue = Epilogue()
    heads: int = 1  # each of so many parts of the rows reads its own part of the activations


class Target(NamedTuple):
    """out = cap * tanh(affine(x) / cap) + addend. Both arrays are (tokens, whole bands), and may be the same."""

    affine: Affine
    out: NDArray[np.float32]
    cap: float | None = None
    addend: NDArray[np.float32] | None = None
    narrow_rows: RowRange | None = None  # of `out`, if this is only a `narrow` product


class _Heads(NamedTuple):
    bands: Integer  # of each
    stride: Integer  # from one head's activations to the next's, counted in tokens


class _Bound(NamedTuple):
    """An `Affine` and its activations, for a kernel. It calls the product through a pointer, so that formats and
    epilogues are compiled apart, not in pairs."""

    multiply: Subroutine
    multiply_few: Subroutine | None  # for an expert that gets up to `_FEW` tokens
    multiply_one: Subroutine | None
    rows: Integer
    epilogue: Epilogue
    heads: _Heads | None


def _bind(affine: Affine, x: Activations, runs: Runs, exact: bool = False) -> _Bound:
    matrix = affine.matrix
    assert x.groups * BAND == affine.heads * matrix.blocks.shape[1] * matrix.format.columns
    form = x.form(Forms.read_by(matrix.format, exact))
    heads = None
    if affine.heads > 1:
        heads = _Heads(matrix.bands // affine.heads, x.groups // affine.heads * form.strides[0] // form.strides[1])

    def multiply(tokens: int) -> Task:
        return product(matrix.blocks, form, format=matrix.format, tiling=Tiling.best(matrix.format, tokens, exact))

    few, one = (multiply(tokens) if matrix.experts > 1 and runs.longest > tokens else None for tokens in (_FEW, 1))
    return _Bound(multiply(runs.longest), few, one, matrix.rows, affine.epilogue, heads)


def _widened(update: Vec) -> list[Vec]:
    if update.dtype == np.float32:
        return [update]
    return [(update << 16).view(np.float32), (update & 0xFFFF0000).view(np.float32)]


class _Totals:
    """Inside a kernel: one unit of a product. Making it multiplies, into scratch."""

    def __init__(self, unit: Vec, bound: _Bound, runs: View) -> None:
        bands = ceil_div(bound.rows, BAND)
        run = runs[unit // bands]
        self.band = unit % bands
        self.first, self.end = run.first[()], run.first[()] + run.count[()]
        self._expert = run.expert[()]
        self._stored_band = self._expert * bands + self.band
        self._epilogue = bound.epilogue
        self.scratch = local(np.float32, LONGEST_RUN + WHOLE_TILES, BAND)

        if (update := bound.epilogue.update) is not None:
            for rank in loop(update.shape[1]):
                update[self.band, rank].prefetch(size=4 * BAND)
        count = run.count[()]
        first = self.first + self.band // bound.heads.bands * bound.heads.stride if bound.heads else self.first
        arguments = self._stored_band, first, count, self.scratch.address
        served = 0
        for multiply, most in ((bound.multiply_one, 1), (bound.multiply_few, _FEW), (bound.multiply, LONGEST_RUN)):
            if multiply:
                with when((count > served) & (count <= most)):
                    multiply(*arguments)
                served = most

    def finished(self, token: Vec) -> Vec:
        """The band of one of the run's tokens, after the epilogue."""
        gain, bias, reduced, update = self._epilogue
        values = Variable(self.scratch[token - self.first, :])
        if gain is not None:
            values.value *= gain[self._expert]
        if bias is not None:
            values.value += bias[span(self._stored_band * BAND, BAND)]
        if update is not None and reduced is not None:
            for index in loop(update.shape[1]):
                by_rank = _widened(update[self.band, index, span(0, BAND)])
                for rank, factors in enumerate(by_rank):
                    values.value = maths.fma(factors, reduced[token, index * len(by_rank) + rank], values.value)
        return values.value


@kernel
def _store(unit: Vec, /, bound: _Bound, runs: RunTable, cap: Real | None, addend: Rows | None, out: Rows) -> None:
    totals = _Totals(unit, bound, runs)
    columns = span(totals.band * BAND, BAND)
    for token in loop(totals.first, totals.end):
        values = totals.finished(token)
        if cap is not None:
            values = maths.soft_cap(values, cap)
        values = without_padding(values, totals.band * BAND, bound.rows)
        out[token, columns] = values if addend is None else values + addend[token, columns]


@kernel
def _activate(
    unit: Vec, /, first: _Bound, second: _Bound | None, runs: RunTable, out: Activations, *, functions: Functions
) -> None:
    function, second_function = functions
    inputs = _Totals(unit, first, runs)
    factors = None if second is None else _Totals(unit, second, runs)
    for token in loop(inputs.first, inputs.end):
        values = maths.FUNCTIONS[function](inputs.finished(token))
        if factors is not None:
            factor = factors.finished(token)
            values *= maths.FUNCTIONS[second_function](factor) if second_function else factor
        inputs.scratch[token - inputs.first, :] = values
    for token in loop(inputs.first, inputs.end):  # apart, since the CPU overlaps only short chains of steps
        put_group(out, inputs.band, token, inputs.scratch[token - inputs.first, :])


def _cost(tokens: Count, matrices: list[Matrix]) -> dict[str, Count]:
    weights = sum(matrix.rows * matrix.columns for matrix in matrices)

    def read(count: int) -> int:
        return sum(matrix.blocks.nbytes // matrix.experts * min(count, matrix.experts) for matrix in matrices)

    return {"cost": tokens * weights, "weight_bytes": tokens.map(read)}


def project(plan: Plan, name: str, x: Activations, runs: Runs, targets: Sequence[Target], exact: bool = False) -> None:
    """Products of one `x`, as one job."""
    tasks = []
    for affine, out, cap, addend, narrow_rows in targets:
        assert out.shape == (x.tokens, affine.matrix.bands * BAND)
        if narrow_rows is not None:
            tasks.append(multiply_narrow(affine.matrix, x.floats, narrow_rows, out))
            continue
        task = _store(_bind(affine, x, runs, exact), runs.table, cap, addend, out)
        tasks.append((task, runs.used * affine.matrix.bands))
    plan.add(name, *tasks, **_cost(runs.tokens, [target.affine.matrix for target in targets]))


def activate(
    plan: Plan, x: Activations, runs: Runs, functions: Functions, first: Affine, second: Affine | None, out: Activations
) -> None:
    """out = functions[0](first(x)) * functions[1](second(x)), ready for the next product."""
    matrices = [affine.matrix for affine in (first, second) if affine]
    assert all(matrix.bands == out.groups for matrix in matrices)
    task = _activate(_bind(first, x, runs), second and _bind(second, x, runs), runs.table, out, functions=functions)
    plan.add("gate and up", (task, runs.used * out.groups), **_cost(runs.tokens, matrices))
