"""The gradients of norms and of vectors. Heads may have any size, so these kernels take as many lanes as divide it."""

from collections.abc import Callable
from math import gcd
from typing import NamedTuple

import numpy as np

from qcandle.backends.cpu.products.activations import token_units, unit_tokens
from qcandle.backends.cpu.training.lowering import Normalized
from qcandle.backends.cpu.training.step import TrainingStep
from qcandle.graph.backward import NormBack, VectorGradient
from qcandle.kernels.arguments import Indices, Integer, Real, Rows, Vector
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import sqrt, total
from qcandle.kernels.memory import View, span
from qcandle.kernels.vector import Vec, constant
from qcandle.quant.format import GROUP


class _Norm(NamedTuple):
    x: Rows
    width: Integer
    size: Integer  # of the parts that are normalized apart
    epsilon: Real


class _Part:
    """Inside a kernel: one such part of a row, with its mean and variance."""

    def __init__(self, x: View, norm: _Norm, lanes: int, centered: bool) -> None:
        self._x = x
        self._size = norm.size
        self._lanes = lanes
        self._mean = self.mean_of(lambda columns: x[columns]) if centered else 0.0
        self.variance = self.mean_of(lambda columns: self.deviations(columns) * self.deviations(columns)) + norm.epsilon
        self.scale = 1.0 / sqrt(self.variance)

    def mean_of(self, term: Callable[[span], Vec]) -> Vec:
        sums = Variable(constant(0, np.float32, self._lanes))
        for column in loop(0, self._size, self._lanes):
            sums.value += term(span(column, self._lanes))
        return total(sums.value) / self._size.astype(np.float32)

    def deviations(self, columns: span) -> Vec:
        return self._x[columns] - self._mean


@kernel
def _normalized(unit: Vec, /, norm: _Norm, out: Rows, *, lanes: int, centered: bool) -> None:
    for token in loop(*unit_tokens(unit, out.shape[0])):
        for start in loop(0, norm.width, norm.size):
            part = _Part(norm.x[token].skip(start), norm, lanes, centered)
            for column in loop(0, norm.size, lanes):
                out[token, span(start + column, lanes)] = part.deviations(span(column, lanes)) * part.scale


def normalized(step: TrainingStep, value: Normalized) -> None:
    norm = _Norm(step[value.x], value.width, value.size, value.epsilon)
    task = _normalized(norm, step[value], lanes=gcd(value.size, GROUP), centered=value.centered)
    step.plan.add("norm, backward", (task, token_units(step.rows_of(value))))


@kernel
def _norm_back(
    unit: Vec, /, norm: _Norm, g: Rows, weight: Vector | None, out: Rows, *, lanes: int, centered: bool
) -> None:
    for token in loop(*unit_tokens(unit, out.shape[0])):
        for start in loop(0, norm.width, norm.size):
            part = _Part(norm.x[token].skip(start), norm, lanes, centered)
            own_g = g[token].skip(start)
            own_weight = None if weight is None else weight.skip(start % weight.shape[0])

            def weighted(columns: span) -> Vec:
                return own_g[columns] if own_weight is None else own_g[columns] * own_weight[columns]

            stretch = part.mean_of(lambda columns: weighted(columns) * part.deviations(columns)) / part.variance
            shift = part.mean_of(weighted) if centered else 0.0
            for column in loop(0, norm.size, lanes):
                columns = span(column, lanes)
                rest = weighted(columns) - shift - stretch * part.deviations(columns)
                out[token, span(start + column, lanes)] = rest * part.scale


def norm_back(step: TrainingStep, value: NormBack) -> None:
    norm = _Norm(step[value.x], value.width, value.size, value.epsilon)
    weight = step.weights.vectors[value.weight][: value.weight.shape[0]] if value.weight else None
    task = _norm_back(norm, step[value.g], weight, step[value], lanes=gcd(value.size, GROUP), centered=value.centered)
    step.plan.add("norm, backward", (task, token_units(step.rows_of(value))))


@kernel
def _sum_rows(unit: Vec, /, g: Rows, width: Integer, gradient: Vector, places: Indices, *, lanes: int) -> None:
    """A unit is some of the vector's numbers. If heads share the vector, it comes several times in `width`."""
    sums = Variable(constant(0, np.float32, lanes))
    for token in loop(g.shape[0]):
        for column in loop(unit * lanes, width, places.shape[0]):
            sums.value += g[token, span(column, lanes)]
    for lane in range(lanes):
        gradient[places[unit * lanes + lane]] += sums.value[lane]


def vector_gradient(step: TrainingStep, value: VectorGradient) -> None:
    (length,) = value.parameter.shape
    lanes = gcd(length, GROUP)
    task = _sum_rows(step[value.g], value.g.width, *step.gradient_of(value.parameter), lanes=lanes)
    step.plan.add("vector gradients", (task, length // lanes))
