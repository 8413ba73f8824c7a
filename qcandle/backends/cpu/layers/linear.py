"""Projections into scratch and onto the residual stream."""

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.layers.norm import Norm, add_normalized
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Activations, float_rows
from qcandle.backends.cpu.products.matmul import project
from qcandle.backends.cpu.products.matrix import Matrix


def linear(
    plan: Plan, name: str, x: Activations, *matrices: Matrix, cap: float | None = None
) -> list[NDArray[np.float32]]:
    """`x @ matrix.T` for each, in one job, softly capped if there is a `cap`."""
    outs = [float_rows(plan, (name, index), x.tokens, matrix.rows) for index, matrix in enumerate(matrices)]
    project(plan, name, x, *zip(matrices, outs, strict=True), cap=cap)
    return outs


def add_linear(
    plan: Plan, name: str, residual: NDArray[np.float32], x: Activations, matrix: Matrix, norm: Norm | None = None
) -> None:
    """residual += norm(x @ matrix.T)"""
    if norm is None:
        project(plan, name, x, (matrix, residual), accumulate=True)
    else:
        add_normalized(plan, residual, linear(plan, name, x, matrix)[0], norm)
