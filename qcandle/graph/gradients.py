"""The pass that adds gradients to a graph: the chain rule, applied to its operations from the last to the first.

Each operation has one rule. Given the gradient for its result, the rule gives those for its inputs and parameters.
A value that several operations read gets the sum of what they give it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import InputError
from qcandle.graph.backward import (
    AttendBack,
    CapSlope,
    ColumnsBack,
    CrossEntropy,
    CrossEntropyBack,
    Given,
    JoinBack,
    LinearBack,
    MatrixGradient,
    NormBack,
    NormWeightGradient,
    Ones,
    ParameterGradient,
    RotateBack,
    RouteBack,
    RowDots,
    Slope,
    TableGradient,
    VectorGradient,
)
from qcandle.graph.operations import (
    Apply,
    Attend,
    Columns,
    Combine,
    Embed,
    ExpertLinear,
    HeadLinear,
    HeadNorm,
    Join,
    Linear,
    Norm,
    Remember,
    Rotate,
    Route,
    ScaleRows,
    Shares,
    SoftCap,
    Spread,
)
from qcandle.graph.values import Add, Multiply, Parameter, Scale, Value, ordered

_Gradients: TypeAlias = Iterator[tuple[Value | Parameter, Value]]  # each with what it is for


def gradients(loss: Value, names: Collection[str]) -> list[ParameterGradient]:
    """Of the sum of all of `loss`, for the tensors of these names. A tensor gets one for each of its uses."""
    return passed_back(loss, Ones(loss), names).parameters


class Backward(NamedTuple):
    parameters: list[ParameterGradient]
    given: dict[Value, Value]  # the gradient for each `Given`


def passed_back(output: Value, output_gradient: Value, names: Collection[str]) -> Backward:
    """The same for a part of a model, whose output's gradient is known."""
    order = ordered([output])
    affected: set[Value] = {value for value in order if isinstance(value, Given)}  # no other value needs a gradient
    for value in order:
        if affected.intersection(value.inputs) or any(parameter.name in names for parameter in value.parameters()):
            affected.add(value)

    found: list[ParameterGradient] = []
    sums = {output: output_gradient}
    for value in reversed(order):
        if value not in affected or isinstance(value, Given):
            continue
        lacking = {parameter for parameter in value.parameters() if parameter.name in names}
        for target, g in _rule(value, sums.pop(value)):
            if isinstance(target, Value):
                sums[target] = sums[target] + g if target in sums else g
            elif target.name in names:
                assert isinstance(g, ParameterGradient)
                found.append(g)
                lacking.discard(target)
        if lacking:
            raise InputError(f"{min(parameter.name for parameter in lacking)!r} has no gradient, and must stay frozen")
    return Backward(found, {value: g for value, g in sums.items() if isinstance(value, Given)})


def by_tensor(
    parts: Iterable[ParameterGradient], arrays: Iterable[NDArray[Any]], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, NDArray[Any]]:
    """Add up what a device made of each part."""
    sums: dict[str, NDArray[Any]] = {}
    for part, array in zip(parts, arrays, strict=True):
        name, rows = part.parameter.name, part.parameter.rows
        if name not in sums:
            sums[name] = np.zeros(shapes[name], array.dtype)
        sums[name][slice(None) if rows is None else rows] += array
    return sums


def _rule(value: Value, g: Value) -> _Gradients:
    match value:
        case Add(x, y):
            yield x, g
            yield y, g
        case Multiply(x, y):
            yield x, g * y
            yield y, g * x
        case Scale(x, factor):
            yield x, g * factor
        case ScaleRows(x, factors):
            yield x, ScaleRows(g, factors)
            yield factors, RowDots(g, x)
        case Apply(x, function):
            yield x, g * Slope(x, function)
        case SoftCap(x, cap):
            yield x, g * CapSlope(x, cap)
        case CrossEntropy(logits):
            yield logits, CrossEntropyBack(logits, g)

        case Embed(table, by):
            yield table, TableGradient(table, g, by)
        case Linear(x, weight, bias, gain):
            yield x, LinearBack(g, weight, gain)
            yield weight, MatrixGradient(weight, x, g, gain)
            if bias:
                yield bias, VectorGradient(bias, g)
        case HeadLinear(x, weight):
            yield x, LinearBack(g, weight)
        case Norm(x, weight, bias, epsilon, centered):
            yield x, NormBack(x, g, weight, epsilon, centered, x.width)
            yield weight, NormWeightGradient(weight, x, g, epsilon, centered, x.width)
            if bias:
                yield bias, VectorGradient(bias, g)
        case HeadNorm(x, head_weight, epsilon, size):
            yield x, NormBack(x, g, head_weight, epsilon, False, size)
            if head_weight:
                yield head_weight, NormWeightGradient(head_weight, x, g, epsilon, False, size)

        case Columns(x, start, _):
            yield x, ColumnsBack(g, start, x.width)
        case Join(x, y, heads):
            yield x, JoinBack(g, heads, 0, x.width // heads)
            yield y, JoinBack(g, heads, x.width // heads, g.width // heads)
        case Rotate(x, rope, head_size):
            yield x, RotateBack(g, rope, head_size)
        case Remember(keys, values, _):  # its gradient has the keys', and then the values'
            yield keys, Columns(g, 0, keys.width)
            yield values, Columns(g, keys.width, g.width)
        case Attend(queries, memory, sizes, sinks=sinks):
            every = AttendBack(queries, memory, g, (value,))
            yield queries, Columns(every, 0, queries.width)
            yield memory, Columns(every, queries.width, every.width - sizes.query)
            if sinks:
                yield sinks, VectorGradient(sinks, Columns(every, every.width - sizes.query, every.width))

        case Route(logits):  # its gradient is that of its weights
            yield logits, RouteBack(logits, value, g)
        case Shares(routes):
            yield routes, g
        case Spread(x, routes):
            yield x, Combine(g, routes, weighted=False)
        case ExpertLinear(x, routes, weight, gain):
            yield x, LinearBack(g, weight, gain, routes)
        case Combine(x, routes, weighted):
            spread = Spread(g, routes)
            yield x, ScaleRows(spread, Shares(routes)) if weighted else spread
            if weighted:
                yield routes, RowDots(spread, x)

        case _:
            raise InputError(f"the operation {type(value).__name__} has no gradient")
