"""Products as jobs: how they are cut into units, and what becomes of their totals while those are still in cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.control import loop
from qcandle.cpu.kernel import kernel
from qcandle.cpu.maths import exp, minimum
from qcandle.cpu.memory import local, span
from qcandle.cpu.plan import Plan
from qcandle.cpu.vector import Vec, constant, where
from qcandle.quant.activations import Activations, activations, put_group
from qcandle.quant.formats.floats import F32
from qcandle.quant.matrix import Matrix
from qcandle.quant.product import BAND, Tiling, product

_MOST_TOKENS = 264  # in a unit, so that their activations stay in the second level of cache
_WHOLE_TILES = 12  # a multiple of every register tile's tokens


class _Linear(NamedTuple):
    multiply: Any  # a call through a pointer, so that epilogues and formats are compiled apart, not in pairs
    bias: Any


def _linear(matrix: Matrix, x: Activations, exact: bool = False) -> _Linear:
    assert len(x.rounded) * BAND == matrix.blocks.shape[1] * matrix.format.columns
    form, tiling = x.form_for(F32() if exact else matrix.format), Tiling.best(matrix.format, x.tokens, exact)
    return _Linear(product(matrix.blocks, form, format=matrix.format, tiling=tiling), matrix.bias)


def _cut(tokens: int) -> tuple[int, int]:
    """(runs of tokens, tokens in a run). A unit is one band for one run."""
    runs = -(-tokens // _MOST_TOKENS)
    return runs, -(-tokens // (runs * _WHOLE_TILES)) * _WHOLE_TILES


def _locate(unit: Vec, bands: Vec, run: Vec, tokens: Vec) -> tuple[Vec, Vec, Vec]:
    """(band, first token, tokens)"""
    first = unit // bands * run
    return unit % bands, first, minimum(run, tokens - first)


def _totals(linear: _Linear, band: Vec, first: Vec, count: Vec) -> Callable[[Vec], Vec]:
    """Multiply into scratch, and return how to read a token's band."""
    totals = local(np.float32, _MOST_TOKENS + _WHOLE_TILES, BAND)
    linear.multiply(band, first, count, totals.address)
    return lambda t: totals[t, :] if linear.bias is None else totals[t, :] + linear.bias[span(band * BAND, BAND)]


@kernel
def _store(unit: Vec, /, linear: _Linear, rows: Vec, run: Vec, residual: Any, out: Any) -> None:
    band, first, count = _locate(unit, (rows + BAND - 1) // BAND, run, out.shape[0])
    totals, columns = _totals(linear, band, first, count), span(band * BAND, BAND)
    is_real = constant(np.arange(BAND), np.int32) < (rows - band * BAND).astype(np.int32)
    for t in loop(count):
        values = where(is_real, totals(t), 0.0)
        out[first + t, columns] = values if residual is None else values + residual[first + t, columns]


@kernel
def _gate(unit: Vec, /, gate: _Linear, up: _Linear, run: Vec, out: Activations) -> None:
    band, first, count = _locate(unit, out.rounded.shape[0], run, out.tokens)
    gates, ups = _totals(gate, band, first, count), _totals(up, band, first, count)
    for t in loop(count):
        put_group(out, band, first + t, gates(t) / (1.0 + exp(-gates(t))) * ups(t))


def _cost(x: Activations, *matrices: Matrix) -> int:
    return int(x.tokens) * sum(matrix.rows * matrix.columns for matrix in matrices)


def project(
    plan: Plan,
    name: str,
    x: Activations,
    *targets: tuple[Matrix, NDArray[np.float32]],
    accumulate: bool = False,
    exact: bool = False,
) -> None:
    """For each (matrix, out), in one job: out = x @ matrix.T, or out += that. `out` is (tokens, whole bands)."""
    runs, run = _cut(x.tokens)
    tasks = []
    for matrix, out in targets:
        assert out.shape == (x.tokens, matrix.bands * BAND)
        task = _store(_linear(matrix, x, exact), matrix.rows, run, out if accumulate else None, out)
        tasks.append((task, runs * matrix.bands))
    plan.add(name, *tasks, cost=_cost(x, *(matrix for matrix, _ in targets)))


def swiglu(plan: Plan, x: Activations, gate: Matrix, up: Matrix) -> Activations:
    """silu(x @ gate.T) * (x @ up.T), ready for the next product."""
    assert gate.rows == up.rows
    runs, run = _cut(x.tokens)
    out = activations(plan, "gated", x.tokens, gate.rows)
    task = _gate(_linear(gate, x), _linear(up, x), run, out)
    plan.add("gate and up", (task, runs * gate.bands), cost=_cost(x, gate, up))
    return out
