"""Products as jobs: how they are cut into units, and what becomes of their totals while those are still in cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Activations, activations, float_rows, put_group
from qcandle.backends.cpu.products.matrix import Matrix
from qcandle.backends.cpu.products.product import BAND, Tiling, product
from qcandle.kernels import maths
from qcandle.kernels.control import Variable, loop, when
from qcandle.kernels.kernel import Task, kernel
from qcandle.kernels.memory import local, span
from qcandle.kernels.vector import Vec, constant, where
from qcandle.quant.formats.floats import F32

# A run is some neighbouring tokens, and the expert that they go to. A unit of work is one band for one run.
RUN = np.dtype([("expert", "i8"), ("first", "i8"), ("count", "i8")])
LONGEST_RUN = 264  # so that its activations stay in the second level of cache
_WHOLE_TILES = 12  # a multiple of every register tile's tokens
_ACTIVATIONS = {"silu": maths.silu, "gelu": maths.gelu}


class Runs(NamedTuple):
    table: NDArray[np.void]
    longest: int


def _even_runs(plan: Plan, tokens: int) -> Runs:
    length = -(-tokens // (-(-tokens // LONGEST_RUN) * _WHOLE_TILES)) * _WHOLE_TILES
    runs = [(0, first, min(length, tokens - first)) for first in range(0, tokens, length)]
    return plan.once((Runs, tokens), lambda: Runs(np.array(runs, RUN), tokens))


class _Linear(NamedTuple):
    multiply: Any  # a call through a pointer, so that epilogues and formats are compiled apart, not in pairs
    multiply_one: Any  # for an expert that gets a single token, or None
    rows: Any
    bias: Any
    reduced: Any  # (tokens, rank): the activations times a low-rank update's `a`, or None
    b: Any


def _linears(plan: Plan, x: Activations, matrices: list[Matrix], runs: Runs, exact: bool = False) -> list[_Linear]:
    def multiply(matrix: Matrix, tokens: int) -> Task:
        assert len(x.rounded) * BAND == matrix.blocks.shape[1] * matrix.format.columns
        form = x.form_for(F32() if exact else matrix.format)
        tiling = Tiling.best(matrix.format, tokens, exact)
        return product(matrix.blocks, form, format=matrix.format, tiling=tiling)

    updates = {index: matrix.update for index, matrix in enumerate(matrices) if matrix.update}
    reduced = {index: float_rows(plan, ("reduced", index), x.tokens, u.a.rows) for index, u in updates.items()}
    if updates:
        project(plan, "adapters", x, *((updates[index].a, out) for index, out in reduced.items()))
    return [
        _Linear(
            multiply(matrix, runs.longest),
            multiply(matrix, 1) if matrix.experts > 1 and runs.longest > 1 else None,
            matrix.rows,
            matrix.bias,
            reduced.get(index),
            matrix.update and matrix.update.b,
        )
        for index, matrix in enumerate(matrices)
    ]


def _locate(unit: Vec, linear: _Linear, runs: Any) -> tuple[Vec, Any]:
    """(band, run)"""
    bands = (linear.rows + BAND - 1) // BAND
    return unit % bands, runs[unit // bands]


def _totals(linear: _Linear, band: Vec, run: Any) -> Callable[[Vec], Vec]:
    """Multiply into scratch, and return how to read the band of one of the run's tokens."""
    totals = local(np.float32, LONGEST_RUN + _WHOLE_TILES, BAND)
    first = run.first[()]
    count = run.count[()]
    stacked = run.expert[()] * ((linear.rows + BAND - 1) // BAND) + band
    for rank in loop(linear.b.shape[1]) if linear.b is not None else ():
        linear.b[band, rank].prefetch(size=4 * BAND)
    if linear.multiply_one:
        with when(count.equals(1)):
            linear.multiply_one(stacked, first, count, totals.address)
    with when(count > (1 if linear.multiply_one else 0)):
        linear.multiply(stacked, first, count, totals.address)

    def read(token: Vec) -> Vec:
        values = Variable(totals[token - first, :])
        if linear.bias is not None:
            values.value += linear.bias[span(band * BAND, BAND)]
        if linear.b is not None:
            for rank in loop(linear.b.shape[1]):
                values.value = maths.fma(linear.b[band, rank, span(0, BAND)], linear.reduced[token, rank], values.value)
        return values.value

    return read


def _tokens(run: Any) -> Any:
    return loop(run.first[()], run.first[()] + run.count[()])


@kernel
def _store(unit: Vec, /, linear: _Linear, runs: Any, cap: Vec | None, out: Any, *, accumulate: bool) -> None:
    band, run = _locate(unit, linear, runs)
    totals = _totals(linear, band, run)
    columns = span(band * BAND, BAND)
    is_real = constant(np.arange(BAND), np.int32) < (linear.rows - band * BAND).astype(np.int32)
    for token in _tokens(run):
        values = where(is_real, totals(token) if cap is None else maths.soft_cap(totals(token), cap), 0.0)
        out[token, columns] = values + out[token, columns] if accumulate else values


@kernel
def _activate(
    unit: Vec, /, first: _Linear, second: _Linear | None, runs: Any, out: Activations, *, function: str
) -> None:
    band, run = _locate(unit, first, runs)
    inputs = _totals(first, band, run)
    factors = second and _totals(second, band, run)
    for token in _tokens(run):
        values = _ACTIVATIONS[function](inputs(token))
        put_group(out, band, token, values * factors(token) if factors else values)


def _cost(x: Activations, matrices: list[Matrix]) -> dict[str, int]:
    weights = sum(matrix.rows * matrix.columns for matrix in matrices)
    read = sum(matrix.blocks.nbytes // matrix.experts * min(x.tokens, matrix.experts) for matrix in matrices)
    return {"cost": x.tokens * weights, "weight_bytes": read}


def project(
    plan: Plan,
    name: str,
    x: Activations,
    *targets: tuple[Matrix, NDArray[np.float32]],
    accumulate: bool = False,
    exact: bool = False,
    cap: float | None = None,
    runs: Runs | None = None,
) -> None:
    """For each (matrix, out), in one job: out = x @ matrix.T, or out += that. `out` is (tokens, whole bands)."""
    matrices = [matrix for matrix, _ in targets]
    runs = runs or _even_runs(plan, x.tokens)
    tasks = []
    for linear, (matrix, out) in zip(_linears(plan, x, matrices, runs, exact), targets, strict=True):
        assert out.shape == (x.tokens, matrix.bands * BAND)
        tasks.append((_store(linear, runs.table, cap, out, accumulate=accumulate), len(runs.table) * matrix.bands))
    plan.add(name, *tasks, **_cost(x, matrices))


def activate(
    plan: Plan, x: Activations, function: str, gate: Matrix | None, up: Matrix, runs: Runs | None = None
) -> Activations:
    """function(x @ gate.T) * (x @ up.T), or function(x @ up.T) without a gate, ready for the next product."""
    matrices = [gate, up] if gate else [up]
    runs = runs or _even_runs(plan, x.tokens)
    assert matrices[0].rows == up.rows
    first, second, *_ = *_linears(plan, x, matrices, runs), None
    out = activations(plan, "activated", x.tokens, up.rows)
    task = _activate(first, second, runs.table, out, function=function)
    plan.add("gate and up", (task, len(runs.table) * up.bands), **_cost(x, matrices))
    return out
