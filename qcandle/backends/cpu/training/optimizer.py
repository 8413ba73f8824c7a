"""AdamW in float32. All tensors lie end to end, so that a step is one job, and one pass over memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from qcandle.backends.cpu.plan import run_once
from qcandle.backends.learning import Learned, Update
from qcandle.integers import round_up
from qcandle.kernels.arguments import Array, Real, Vector
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma, sqrt, total
from qcandle.kernels.memory import View, span, zeros
from qcandle.kernels.vector import Vec, constant, where

if TYPE_CHECKING:
    from qcandle.tensor.qtensor import QTensor

_LANES = 16  # a cache line
_SLACK = 32  # floats after each tensor, since a kernel reads whole groups
_UNIT = 1 << 15  # floats. It does not depend on the threads, so neither does the order of a sum.
_NEGLIGIBLE = 1e-30
_COST = 100  # of a weight, in multiply-adds: the time goes to waiting for memory

_Bounds = Annotated[Any, Array(np.int64, 2)]  # each unit's start and stop, within one tensor


class _Everything(NamedTuple):
    values: Vector
    gradient: Vector
    mean: Vector
    square: Vector


class _Factors(NamedTuple):
    gradient_scale: Real
    mean_rate: Real  # 1 - beta
    square_rate: Real
    root_correction: Real
    epsilon: Real
    decay: Real
    step_size: Real


def _before(array: View, start: Vec, stop: Vec) -> Vec:
    """A vector's worth, with zeros from `stop` on: other kernels may leave anything in the slack."""
    is_inside = constant(np.arange(_LANES), np.int32) < (stop - start).astype(np.int32)
    return where(is_inside, array[span(start, _LANES)], 0.0)


def _flushed(x: Vec) -> Vec:
    """The moments of a weight that gets no gradient would fade into subnormal numbers, which are slow."""
    return where(abs(x) < _NEGLIGIBLE, 0.0, x)


@kernel
def _sum_squares(unit: Vec, /, gradient: Vector, bounds: _Bounds, out: Annotated[Any, Array(np.float64, 1)]) -> None:
    stop = bounds[unit, 1]
    sums = Variable(constant(0, np.float64, _LANES))
    for start in loop(bounds[unit, 0], stop, _LANES):
        g = _before(gradient, start, stop).astype(np.float64)
        sums.value = fma(g, g, sums.value)
    out[unit] = total(sums.value)


@kernel
def _adamw(unit: Vec, /, arrays: _Everything, bounds: _Bounds, factors: _Factors) -> None:
    stop = bounds[unit, 1]
    for start in loop(bounds[unit, 0], stop, _LANES):
        here = span(start, _LANES)
        g = _before(arrays.gradient, start, stop) * factors.gradient_scale
        mean = _flushed(fma(factors.mean_rate, g - arrays.mean[here], arrays.mean[here]))
        square = _flushed(fma(factors.square_rate, g * g - arrays.square[here], arrays.square[here]))
        direction = mean / fma(sqrt(square), factors.root_correction, factors.epsilon)
        arrays.values[here] = fma(-factors.step_size, direction, arrays.values[here] * factors.decay)
        arrays.gradient[here] = 0.0
        arrays.mean[here] = mean
        arrays.square[here] = square


class Optimizer:
    def __init__(self, initial: Mapping[str, QTensor], threads: int) -> None:
        places: dict[str, slice] = {}
        size = 0
        for name, tensor in initial.items():
            places[name] = slice(size, size + math.prod(tensor.shape))
            size = round_up(places[name].stop + _SLACK, _LANES)
        bounds = [
            (start, min(start + _UNIT, place.stop))
            for place in places.values()
            for start in range(place.start, place.stop, _UNIT)
        ]
        self._threads = threads
        self._cost = _COST * size
        self._bounds = np.array(bounds, np.int64).reshape(-1, 2)
        self._arrays = _Everything(*(zeros(np.float32, size) for _ in _Everything._fields))

        self.learned: dict[str, Learned] = {}
        for name, tensor in initial.items():
            self.learned[name] = Learned(*(array[places[name]].reshape(tensor.shape) for array in self._arrays))
            self.learned[name].values[...] = tensor.dequantize(threads=threads)
            tensor._release()

    def gradient_norm(self) -> float:
        sums = np.zeros(len(self._bounds))
        run_once(_sum_squares(self._arrays.gradient, self._bounds, sums), len(sums), self._threads, cost=self._cost)
        return math.sqrt(sums.sum())

    def update(self, update: Update) -> None:
        """As `adamw` of the `numba` device, with all that is the same for every weight worked out first."""
        first_beta, second_beta = update.betas
        factors = _Factors(
            gradient_scale=float(update.gradient_scale),
            mean_rate=1.0 - first_beta,
            square_rate=1.0 - second_beta,
            root_correction=1.0 / math.sqrt(1.0 - second_beta**update.step),
            epsilon=float(update.epsilon),
            decay=1.0 - update.learning_rate * update.weight_decay,
            step_size=update.learning_rate / (1.0 - first_beta**update.step),
        )
        run_once(_adamw(self._arrays, self._bounds, factors), len(self._bounds), self._threads, cost=self._cost)
