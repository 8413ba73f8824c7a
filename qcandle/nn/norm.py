"""Normalization, fused with rounding the activations."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.control import Variable, loop
from qcandle.cpu.kernel import kernel
from qcandle.cpu.maths import fma, sqrt, total
from qcandle.cpu.memory import span
from qcandle.cpu.plan import Plan
from qcandle.cpu.vector import Vec, constant
from qcandle.quant.activations import Activations, activations, put_group, token_units, unit_tokens
from qcandle.quant.format import GROUP


class Norm(NamedTuple):
    weight: Any  # padded with zeros to whole groups
    width: Any
    epsilon: Any


@kernel
def _rms_norm(unit: Vec, /, x: Any, norm: Norm, out: Activations) -> None:
    for token in loop(*unit_tokens(unit, out.tokens)):
        squares = Variable(constant(0, np.float32, GROUP))
        for column in loop(0, norm.width, GROUP):
            values = x[token, span(column, GROUP)]
            squares.value = fma(values, values, squares.value)
        scale = 1.0 / sqrt(total(squares.value) / norm.width.astype(np.float32) + norm.epsilon)
        for column in loop(0, norm.width, GROUP):
            columns = span(column, GROUP)
            put_group(out, column // GROUP, token, x[token, columns] * scale * norm.weight[columns])


def normalize(plan: Plan, x: NDArray[np.float32], norm: Norm) -> Activations:
    out = activations(plan, "normalized", len(x), norm.width)
    plan.add("norm", (_rms_norm(x, norm, out), token_units(len(x))))
    return out
