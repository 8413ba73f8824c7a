"""The cross entropy of each row of logits, and its gradient."""

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.products.activations import without_padding
from qcandle.backends.cpu.training.lowering import Errors, Odds
from qcandle.backends.cpu.training.step import TrainingStep
from qcandle.kernels.arguments import Indices, Integer, Rows
from qcandle.kernels.control import Variable, loop, when
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import exp, largest, maximum, total
from qcandle.kernels.memory import span
from qcandle.kernels.vector import Vec, constant, where
from qcandle.quant.format import GROUP

_PEAK, _TOTAL, _AT_TARGET = range(3)  # the columns of `Odds`


@kernel
def _odds(token: Vec, /, logits: Rows, width: Integer, targets: Indices, out: Rows) -> None:
    peaks = Variable(constant(-np.inf, np.float32, GROUP))
    whole_groups = width // GROUP * GROUP  # the zeros that pad the last one are no logits
    for column in loop(0, whole_groups, GROUP):
        peaks.value = maximum(logits[token, span(column, GROUP)], peaks.value)
    peak = Variable(largest(peaks.value))
    for column in loop(whole_groups, width):
        peak.value = maximum(logits[token, column], peak.value)
    sums = Variable(constant(0, np.float32, GROUP))
    for column in loop(0, width, GROUP):
        sums.value += without_padding(exp(logits[token, span(column, GROUP)] - peak.value), column, width)
    out[token, _PEAK] = peak.value
    out[token, _TOTAL] = total(sums.value)
    out[token, _AT_TARGET] = logits[token, maximum(targets[token], 0)]


def odds(step: TrainingStep, value: Odds) -> None:
    task = _odds(step[value.logits], value.logits.width, step.inputs.targets, step[value])
    step.plan.add("loss", (task, step.rows_of(value)))


def losses(odds: NDArray[np.float32]) -> NDArray[np.float64]:
    peaks, totals, at_targets = odds[:, [_PEAK, _TOTAL, _AT_TARGET]].astype(np.float64).T
    with np.errstate(invalid="ignore"):
        return peaks + np.log(totals) - at_targets


@kernel
def _errors(token: Vec, /, logits: Rows, width: Integer, odds: Rows, targets: Indices, out: Rows) -> None:
    has_target = targets[token] >= 0
    peak = odds[token, _PEAK]
    share = 1.0 / odds[token, _TOTAL]
    for column in loop(0, width, GROUP):
        chances = where(has_target, exp(logits[token, span(column, GROUP)] - peak) * share, 0.0)
        out[token, span(column, GROUP)] = without_padding(chances, column, width)
    with when(has_target):
        out[token, targets[token]] -= 1.0


def errors(step: TrainingStep, value: Errors) -> None:
    task = _errors(step[value.logits], value.width, step[value.odds], step.inputs.targets, step[value])
    step.plan.add("loss, backward", (task, step.rows_of(value)))
