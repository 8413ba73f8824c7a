"""RMS and layer normalization of whole rows, fused with what follows them."""

from typing import NamedTuple

import numpy as np

from qcandle.backends.cpu.fused import AddedNorm
from qcandle.backends.cpu.products.activations import (
    Activations,
    column_parts,
    put_group,
    unit_tokens,
    units_of,
    without_padding,
)
from qcandle.backends.cpu.step import Step
from qcandle.graph.operations import Norm
from qcandle.integers import ceil_div, round_up
from qcandle.kernels.arguments import Integer, Real, Rows, Vector
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma, minimum, sqrt, total
from qcandle.kernels.memory import View, span
from qcandle.kernels.vector import Vec, constant
from qcandle.quant.format import GROUP


class _Settings(NamedTuple):
    weight: Vector
    bias: Vector | None
    width: Integer
    part_width: Integer  # columns in a unit
    epsilon: Real


def _mean(row: View, width: Vec) -> Vec:
    sums = Variable(constant(0, np.float32, GROUP))
    for column in loop(0, width, GROUP):
        sums.value += row[span(column, GROUP)]
    return total(sums.value) / width.astype(np.float32)


def _deviations(row: View, column: Vec, width: Vec, mean: Vec | None) -> Vec:
    values = row[span(column, GROUP)]
    return values if mean is None else without_padding(values - mean, column, width)


def _variance(row: View, width: Vec, mean: Vec | None) -> Vec:
    sums = Variable(constant(0, np.float32, GROUP))
    for column in loop(0, width, GROUP):
        deviations = _deviations(row, column, width, mean)
        sums.value = fma(deviations, deviations, sums.value)
    return total(sums.value) / width.astype(np.float32)


@kernel
def _normalize(
    unit: Vec, /, x: Rows, norm: _Settings, addend: Rows | None, out: Activations | Rows, *, centered: bool
) -> None:
    """`out` is rows if there is an `addend`. Each part of a row finds the whole row's variance for itself."""
    parts = ceil_div(norm.width, norm.part_width)
    first = unit % parts * norm.part_width
    end = minimum(first + norm.part_width, norm.width)
    for column in loop(first, end, GROUP):  # the products have pushed these out of every cache
        norm.weight.prefetch(4 * column, 4 * GROUP)
    for token in loop(*unit_tokens(unit // parts, x.shape[0])):
        mean = _mean(x[token], norm.width) if centered else None
        scale = 1.0 / sqrt(_variance(x[token], norm.width, mean) + norm.epsilon)
        for column in loop(first, end, GROUP):
            columns = span(column, GROUP)
            values = _deviations(x[token], column, norm.width, mean) * scale * norm.weight[columns]
            if norm.bias is not None:
                values += norm.bias[columns]
            if addend is None:
                put_group(out, column // GROUP, token, values)
            else:
                out[token, columns] = addend[token, columns] + values  # type: ignore[index]


def normalize(step: Step, value: Norm | AddedNorm) -> None:
    vectors = step.weights.vectors
    addend = step[value.addend] if isinstance(value, AddedNorm) else None
    assert step[value] is not step[value.x]  # each part reads the whole row
    parts = column_parts(step.rows_of(value), value.width, step.plan.threads)
    part_width = round_up(ceil_div(value.width, parts), GROUP)
    settings = _Settings(vectors[value.weight], vectors[value.bias], value.width, part_width, value.epsilon)
    x = step.in_use(value.x)
    task = _normalize(x, settings, addend, step[value], centered=value.centered)
    step.plan.add("norm", (task, units_of(x) * ceil_div(value.width, part_width)))
