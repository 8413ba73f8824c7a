"""What each tensor's type costs in KL divergence.

Each tensor in turn is quantized alone, and a short text goes on from there through the exact model. The divergence at
the end is nearly proportional to the squared error of that tensor's results, which then gives it for the other types.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qcandle.calibration.parts import CutModel, Part, Rows
from qcandle.calibration.rounding import Rounding, each_rounding
from qcandle.calibration.spill import Spill
from qcandle.calibration.walking import Walk
from qcandle.progress import Progress
from qcandle.quant.format import GgmlDType
from qcandle.tensor.qtensor import QTensor
from qcandle.tensor.quantize import quantize

Costs = dict[str, dict[GgmlDType, float]]

_WINDOWS_FOR_INPUTS = 8
_PROBES = 4
_PROBE_TOKENS = 128
_MOST_PROBE_BITS = 4.5  # a finer type's effect would drown in the rounding of the cache


def spread_over(windows: Sequence[Sequence[int]], count: int) -> list[Sequence[int]]:
    return [windows[index] for index in sorted({index * len(windows) // count for index in range(count)})]


@dataclass
class _Trial:
    name: str
    is_lookup: bool  # a tied table has a trial for each of its two uses
    shares: dict[GgmlDType, float]  # each type's squared error, over that of the type that is tried
    walk: Walk
    tensor: QTensor | None

    def is_in(self, part: Part) -> bool:
        return self.name in (part.tables if self.is_lookup else part.taps)

    def changed(self, part: Part) -> dict[str, QTensor]:
        """A product gets floats, so that no activation is rounded: that would add the same to every type."""
        if not (self.tensor and self.is_in(part)):
            return {}
        return {self.name: self.tensor if self.is_lookup else quantize(self.tensor, "F16")}


def _log_odds(logits: Rows) -> Rows:
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


class _Measurement:
    def __init__(
        self,
        model: CutModel,
        windows: Sequence[Sequence[int]],
        choices: Mapping[str, Sequence[GgmlDType]],
        bits: float,
        folder: Path,
        pool: Executor,
    ) -> None:
        self._model = model
        self._choices = choices
        self._bits = min(bits, _MOST_PROBE_BITS)
        self._folder = folder
        self._pool = pool
        self._for_inputs = Walk(model, spread_over(windows, _WINDOWS_FOR_INPUTS), folder)
        self._exact = Walk(model, [ids[:_PROBE_TOKENS] for ids in spread_over(windows, _PROBES)], folder)
        self._trials: list[_Trial] = []

    def _each_trial(self, part: Part) -> Iterator[_Trial]:
        """The earlier parts' trials, and then this one's own, which are made one at a time."""
        yield from self._trials[:]
        model = self._model
        looked_up = {trial.name for trial in self._trials if trial.is_lookup}
        plain = Rounding(None, True, self._pool, model.threads)
        for name in part.tables:
            if name in self._choices and name not in looked_up:
                yield self._new_trial(name, plain, is_lookup=True)
        for name, rounding in each_rounding(model, part, self._for_inputs, self._folder, self._pool):
            if name in self._choices:
                yield self._new_trial(name, rounding, is_lookup=False)

    def _new_trial(self, name: str, rounding: Rounding, *, is_lookup: bool) -> _Trial:
        tensor = self._model.tensors[name]._present()
        errors = rounding.errors(tensor, self._choices[name])
        tried = min(errors, key=lambda dtype: abs(dtype.bits_per_weight - self._bits))
        shares = {dtype: error / (errors[tried] or 1) for dtype, error in errors.items()}
        self._trials.append(_Trial(name, is_lookup, shares, self._exact.fork(), rounding.quantized(tensor, tried)))
        return self._trials[-1]

    def pass_through(self, part: Part) -> None:
        program = part.program([part.output])
        spill = Spill(self._folder)
        for trial in self._each_trial(part):
            changed = trial.changed(part)
            trial.walk.advance(part, part.program([part.output], changed) if changed else program, spill)
            if not any(map(trial.is_in, self._model.parts[part.index + 1 :])):
                trial.tensor = None
        self._exact.advance(part, program, spill)
        part.release()

    def costs(self, head: Part) -> Costs:
        program = head.program([head.output])
        truths = [_log_odds(steps[0][0]) for steps in self._exact.outputs(head, program)]
        chances = [np.exp(truth) for truth in truths]

        def divergence(index: int, logits: Rows) -> float:
            differences = np.subtract(truths[index], _log_odds(logits), out=logits)
            return float(np.einsum("ij,ij->i", chances[index], differences).mean())

        costs: Costs = defaultdict(lambda: defaultdict(float))
        for trial in self._each_trial(head):
            changed = trial.changed(head)
            outputs: Iterable[list[list[Rows]]] = trial.walk.outputs(
                head, head.program([head.output], changed) if changed else program
            )
            logits = [steps[0][0] for steps in outputs]
            measured = max(0.0, float(np.mean(list(self._pool.map(divergence, range(len(logits)), logits)))))
            for dtype, share in trial.shares.items():
                costs[trial.name][dtype] += measured * share
        return costs


def measure_costs(
    model: CutModel,
    windows: Sequence[Sequence[int]],
    choices: Mapping[str, Sequence[GgmlDType]],
    bits: float,
    folder: Path,
    pool: Executor,
    progress: Progress,
) -> Costs:
    """For each of a tensor's `choices`. They are most exact near so many `bits`."""
    measurement = _Measurement(model, windows, choices, bits, folder, pool)
    *body, head = model.parts
    work = len(model.parts) ** 2  # each part carries the trials of all before it
    for part in body:
        progress("measure", part.index**2, work)
        measurement.pass_through(part)
    costs = measurement.costs(head)
    progress("measure", work, work)
    return costs
