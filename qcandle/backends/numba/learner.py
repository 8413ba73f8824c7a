"""Training in the plainest way: each text's gradients in turn, and then AdamW, all in float64."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qcandle.backends.interface import Reading, Settings
from qcandle.backends.learning import Learned, Update
from qcandle.backends.numba.cache import Cache
from qcandle.backends.numba.compiling import Floats
from qcandle.backends.numba.program import Pass, Recipe, placed
from qcandle.graph.backward import CrossEntropy, LinearBack
from qcandle.graph.gradients import gradients
from qcandle.graph.operations import Embed, Linear
from qcandle.graph.values import Parameter, Value, ordered
from qcandle.kernels import compiler

if TYPE_CHECKING:
    from qcandle.tensor.qtensor import QTensor


class NumbaLearner:
    def __init__(
        self, logits: Value, frozen: Mapping[str, QTensor], initial: Mapping[str, QTensor], settings: Settings
    ) -> None:
        loss = CrossEntropy(logits)
        order = ordered([loss])
        self._settings = settings
        self._parts = gradients(loss, initial.keys())
        self._forward = Recipe([loss])
        self._both_ways = Recipe([loss, *self._parts])
        self._frozen = placed(order, frozen, settings)
        self._changing = {parameter for value in order for parameter in value.parameters() if parameter.name in initial}
        self.learned: Mapping[str, Learned] = {name: _starting_at(tensor) for name, tensor in initial.items()}

    def loss(self, readings: Sequence[Reading]) -> float:
        return sum(float(self._run(self._forward, reading)[0].sum()) for reading in readings)

    def add_gradients(self, readings: Sequence[Reading]) -> float:
        loss = 0.0
        for reading in readings:
            losses, *arrays = self._run(self._both_ways, reading)
            loss += float(losses.sum())
            for part, array in zip(self._parts, arrays, strict=True):
                self.learned[part.parameter.name].gradient[_rows(part.parameter)] += array
        return loss

    def gradient_norm(self) -> float:
        with np.errstate(all="ignore"):
            return math.sqrt(sum(np.square(tensor.gradient).sum() for tensor in self.learned.values()))

    def update(self, update: Update) -> None:
        for tensor in self.learned.values():
            adamw(tensor, update)

    def _run(self, recipe: Recipe, reading: Reading) -> list[Floats]:
        current = {parameter: self.learned[parameter.name].values[_rows(parameter)] for parameter in self._changing}
        text = _LearningPass(self._frozen | current, reading._replace(cache=Cache([])), self._settings.threads)
        with compiler.reporting(self._settings.progress), np.errstate(all="ignore"):
            return text.run(recipe)


def adamw(tensor: Learned, update: Update) -> None:
    """Move each weight by about the learning rate if its gradients agree from step to step, and by less if not."""
    values, gradient, mean, square = tensor
    first_beta, second_beta = update.betas
    gradient *= update.gradient_scale
    mean += (1 - first_beta) * (gradient - mean)
    square += (1 - second_beta) * (gradient * gradient - square)

    # Both began at zero, so in the first steps they are too small, by these known factors.
    true_mean = mean / (1 - first_beta**update.step)
    true_square = square / (1 - second_beta**update.step)

    values *= 1 - update.learning_rate * update.weight_decay
    values -= update.learning_rate * true_mean / (np.sqrt(true_square) + update.epsilon)
    gradient[...] = 0


def _starting_at(tensor: QTensor) -> Learned:
    return Learned(np.array(tensor, np.float64), np.zeros(tensor.shape), np.zeros(tensor.shape), np.zeros(tensor.shape))


def _rows(parameter: Parameter) -> Any:
    return slice(None) if parameter.rows is None else parameter.rows


class _LearningPass(Pass):
    """A matrix that is learned is a plain array. `einsum` multiplies without BLAS, whose threads change last bits."""

    def _compute(self, value: Value) -> Any:
        at = self._known
        weights = self._weights
        match value:
            case Linear(x, weight, bias, gain) if isinstance(weights[weight], np.ndarray):
                y = np.einsum("tc,rc->tr", at[x], weights[weight])
                y = y * weights[gain] if gain else y
                return y + weights[bias] if bias else y
            case LinearBack(g, weight, gain) if isinstance(weights[weight], np.ndarray):
                return np.einsum("tr,rc->tc", at[g] * weights[gain] if gain else at[g], weights[weight])
            case Embed(table, by) if isinstance(weights[table], np.ndarray):
                return weights[table][self._reading.indices(by)]
        return super()._compute(value)
