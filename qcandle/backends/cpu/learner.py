"""Training on the CPU. A model is cut before its last norm, into a body and a head.

The body reads a few whole texts at once. The head then takes only the rows that have a target, a slice at a time, so
that logits take a fixed amount of memory. Its gradient goes back through the body.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.forms import with_conversions
from qcandle.backends.cpu.fusion import fused
from qcandle.backends.cpu.training.loss import losses
from qcandle.backends.cpu.training.lowering import Errors, Odds, lowered
from qcandle.backends.cpu.training.optimizer import Optimizer
from qcandle.backends.cpu.training.schedule import TrainingSchedule
from qcandle.backends.cpu.training.tiles import pairs_are_faster
from qcandle.backends.cpu.training.weights import LearningWeights
from qcandle.backends.interface import Reading, Settings
from qcandle.backends.learning import Update
from qcandle.graph.backward import Given
from qcandle.graph.gradients import passed_back
from qcandle.graph.operations import Norm
from qcandle.graph.recomputing import costly_values, recomputed, residuals
from qcandle.graph.values import Value, flattened, ordered, rewritten
from qcandle.quant.format import Quantized

if TYPE_CHECKING:
    from qcandle.tensor.qtensor import QTensor

_MOST_TOKENS = 1024  # of several texts in one step. Longer steps are no faster.
_SHARED_BYTES = 256 << 20  # that several texts may keep for their backward pass
_MOST_KEPT_BYTES = 512 << 20  # that one text may keep. Past that, its layers are computed twice.
_LOGITS_BYTES = 64 << 20  # at most, unless the fewest rows take more
_FEWEST_IN_SLICE = 64


def _graphs(logits: Value, names: Collection[str], by_pairs: Collection[str]) -> dict[str, list[Value]]:
    """A body's first output is its hidden rows. A head's are its odds, and the gradient for those rows."""
    hidden = next(value.x for value in reversed(ordered([logits])) if isinstance(value, Norm))
    given = Given(hidden.width)
    (logits,) = rewritten([logits], lambda value: given if value is hidden else value)
    odds = Odds(logits)
    head = passed_back(logits, Errors(logits, odds), names)
    hidden, *gradients = lowered([hidden, *passed_back(hidden, Given(hidden.width), names).parameters], by_pairs)
    graphs: dict[str, list[Value]] = {
        "body": [hidden],
        "head": [odds],
        "body and back": [hidden, *recomputed(gradients, hidden, costly_values(hidden))],
        "body twice and back": [hidden, *recomputed(gradients, hidden, residuals(hidden))],
        "head and back": lowered([odds, head.given[given], *head.parameters], by_pairs),
    }
    return {name: with_conversions(fused(outputs)) for name, outputs in graphs.items()}


def _in_steps(readings: Sequence[Reading], most_tokens: int) -> Iterator[list[Reading]]:
    step: list[Reading] = []
    tokens = 0
    for reading in readings:
        if step and tokens + len(reading.ids) > most_tokens:
            yield step
            step = []
            tokens = 0
        step.append(reading)
        tokens += len(reading.ids)
    if step:
        yield step


def _rows_in_slice(vocabulary: int) -> int:
    """A power of two, which a step has room for with no padding."""
    rows = _FEWEST_IN_SLICE
    while 2 * rows * vocabulary * np.float32().itemsize <= _LOGITS_BYTES:
        rows *= 2
    return rows


class CpuLearner:
    def __init__(
        self, logits: Value, frozen: Mapping[str, QTensor], initial: Mapping[str, QTensor], settings: Settings
    ) -> None:
        quantized = {name for name, tensor in frozen.items() if isinstance(tensor.dtype, Quantized)}
        graphs = _graphs(logits, initial.keys(), quantized if pairs_are_faster() else ())
        self._optimizer = Optimizer(initial, settings.threads)
        self.learned = self._optimizer.learned
        views = {name: tensor._over(self.learned[name].values) for name, tensor in initial.items()}
        self._weights = LearningWeights(ordered(flattened(graphs)), {**frozen, **views}, self.learned, settings)
        self._parts = {name: TrainingSchedule(outputs, self._weights, settings) for name, outputs in graphs.items()}
        self._rows_in_slice = _rows_in_slice(logits.width)

    def loss(self, readings: Sequence[Reading]) -> float:
        self._weights.refresh()
        steps = _in_steps(readings, _MOST_TOKENS)
        return sum(self._read(texts, self._parts["body"], self._parts["head"]) for texts in steps)

    def add_gradients(self, readings: Sequence[Reading]) -> float:
        self._weights.refresh()
        kept = self._parts["body and back"].bytes_per_token
        loss = 0.0
        for texts in _in_steps(readings, min(_MOST_TOKENS, _SHARED_BYTES // kept)):
            fits = kept * len(texts[0].ids) <= _MOST_KEPT_BYTES
            body = self._parts["body and back" if fits else "body twice and back"]
            loss += self._read(texts, body, self._parts["head and back"])
        return loss

    def gradient_norm(self) -> float:
        return self._optimizer.gradient_norm()

    def update(self, update: Update) -> None:
        self._optimizer.update(update)

    def _read(self, texts: Sequence[Reading], body: TrainingSchedule, head: TrainingSchedule) -> float:
        """The summed loss. The body is given the head's gradient only if it has something to learn."""
        targets = np.concatenate([text.targets for text in texts])
        step = body.step_for(len(targets))
        step.inputs.fill(texts)
        step.opening.run()
        hidden = step[body.outputs[0]][:, : body.outputs[0].width]
        if step.given is not None:
            step.given[:] = 0
        loss = 0.0
        rows = np.flatnonzero(targets >= 0)
        for first in range(0, len(rows), self._rows_in_slice):
            some = rows[first : first + self._rows_in_slice]
            odds, *gradient = _predict(head, hidden[some], targets[some])
            loss += float(losses(odds).sum())
            if step.given is not None:
                step.given[some] = gradient[0]
        if step.given is not None:
            step.plan.run()
        return loss


def _predict(
    head: TrainingSchedule, hidden: NDArray[np.float32], targets: NDArray[np.int64]
) -> list[NDArray[np.float32]]:
    count = len(targets)
    step = head.step_for(count)
    assert step.given is not None
    step.given[:count] = hidden
    step.given[count:] = 0
    step.inputs.targets[:count] = targets
    step.inputs.targets[count:] = -1
    step.plan.run()
    return [step[output][:count, : output.width] for output in head.outputs if output.has_rows]
