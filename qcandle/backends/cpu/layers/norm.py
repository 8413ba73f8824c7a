"""RMS and layer normalization, fused with what follows them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Activations, activations, put_group, token_units, unit_tokens
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma, sqrt, total
from qcandle.kernels.memory import span
from qcandle.kernels.vector import Vec, constant, where
from qcandle.quant.format import GROUP


class Norm(NamedTuple):
    weight: Any  # padded with zeros to whole groups, as `bias` is
    bias: Any  # or None
    width: Any
    epsilon: Any
    centered: Any  # True for layer normalization, or None


def normalized_head(head: Vec, norm: Norm | None) -> Vec:
    """Inside a kernel: RMS normalization of a vector that fits in registers."""
    if norm is None:
        return head
    scale = 1.0 / sqrt(total(head * head) / float(head.lanes) + norm.epsilon)
    return head * scale * norm.weight[span(0, head.lanes)]


def _mean(width: Vec, add: Callable[[Vec, Vec], Vec]) -> Vec:
    sums = Variable(constant(0, np.float32, GROUP))
    for column in loop(0, width, GROUP):
        sums.value = add(column, sums.value)
    return total(sums.value) / width.astype(np.float32)


@kernel
def _normalize(unit: Vec, /, x: Any, norm: Norm, out: Any) -> None:
    """`out` is `Activations`, or float rows to add to."""
    for token in loop(*unit_tokens(unit, x.shape[0])):
        mean = None
        if norm.centered is not None:
            mean = _mean(norm.width, lambda column, sums: sums + x[token, span(column, GROUP)])

        def deviations(column: Vec) -> Any:
            values = x[token, span(column, GROUP)]
            lane = constant(np.arange(GROUP), np.int32)
            return values if mean is None else where(lane < (norm.width - column).astype(np.int32), values - mean, 0.0)

        variance = _mean(norm.width, lambda column, sums: fma(deviations(column), deviations(column), sums))
        scale = 1.0 / sqrt(variance + norm.epsilon)
        for column in loop(0, norm.width, GROUP):
            columns = span(column, GROUP)
            values = deviations(column) * scale * norm.weight[columns]
            values = values if norm.bias is None else values + norm.bias[columns]
            if isinstance(out, Activations):
                put_group(out, column // GROUP, token, values)
            else:
                out[token, columns] += values


def normalize(plan: Plan, x: NDArray[np.float32], norm: Norm) -> Activations:
    out = activations(plan, "normalized", len(x), norm.width)
    plan.add("norm", (_normalize(x, norm, out), token_units(len(x))))
    return out


def add_normalized(plan: Plan, residual: NDArray[np.float32], x: NDArray[np.float32], norm: Norm) -> None:
    plan.add("norm", (_normalize(x, norm, residual), token_units(len(x))))
