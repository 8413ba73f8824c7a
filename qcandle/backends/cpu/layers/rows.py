"""Float rows, one for each token: looking them up, scaling them, choosing among them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Activations, activations, float_rows, put_group
from qcandle.backends.cpu.products.matrix import Matrix, expand_rows
from qcandle.kernels.control import loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma
from qcandle.kernels.memory import span
from qcandle.kernels.vector import Vec
from qcandle.quant.format import GROUP
from qcandle.quant.formats.floats import F32


def look_up(plan: Plan, name: str, table: Matrix, indices: NDArray[np.int64]) -> NDArray[np.float32]:
    x = float_rows(plan, name, len(indices), table.columns)
    expand_rows(plan, table, indices, x)
    return x


@kernel
def _assign(token: Vec, /, out: Any, x: Any, scale: Vec, addend: Any) -> None:
    for column in loop(0, x.shape[1], GROUP):
        columns = span(column, GROUP)
        out[token, columns] = fma(x[token, columns], scale, 0.0 if addend is None else addend[token, columns])


def assign(
    plan: Plan, out: NDArray[np.float32], x: NDArray[np.float32], scale: float = 1.0, addend: Any = None
) -> None:
    """out = x * scale + addend"""
    plan.add("scale and add", (_assign(out, x, scale, addend), len(x)))


@kernel
def _take(index: Vec, /, x: Any, mixed: Activations, rows: Any, x_out: Any, mixed_out: Activations) -> None:
    row = rows[index]
    for column in loop(0, x.shape[1], GROUP):
        x_out[index, span(column, GROUP)] = x[row, span(column, GROUP)]
    for group in loop(mixed.floats.shape[0]):
        put_group(mixed_out, group, index, mixed.floats[group, row, span(0, GROUP)])


def take(
    plan: Plan, rows: list[int], x: NDArray[np.float32], mixed: Activations
) -> tuple[NDArray[np.float32], Activations]:
    """Those rows of both."""
    if len(rows) == len(x):
        return x, mixed
    x_out = float_rows(plan, "kept residual", len(rows), x.shape[1])
    mixed_out = activations(plan, "kept", len(rows), len(mixed.form_for(F32())) * GROUP)
    plan.add("take rows", (_take(x, mixed, np.array(rows, np.int64), x_out, mixed_out), len(rows)))
    return x_out, mixed_out
