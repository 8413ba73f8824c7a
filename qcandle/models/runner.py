"""Running a decoder: each shape of step is recorded once, and then replayed."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.plan import Plan
from qcandle.models.decoder import Decoder
from qcandle.nn.batch import Batch, Reading, Shape

_SMALL_STEP = 32  # tokens
_SMALL_STEPS_KEPT = 8


class _Step(NamedTuple):
    plan: Plan
    batch: Batch
    logits: NDArray[np.float32]


class Runner:
    def __init__(self, decoder: Decoder, threads: int) -> None:
        self.decoder, self.threads = decoder, threads
        self._idle: dict[Shape, _Step] = {}  # least recently used first. A thread takes a step out to run it.

    def step(self, readings: Sequence[Reading]) -> NDArray[np.float32]:
        """Read the tokens into their caches, and return the wanted logits, one text's after another's."""
        shape = Shape.of(readings)
        step = self._idle.pop(shape, None) or self._record(shape)
        step.batch.fill(readings)
        step.plan.run()
        if len(step.logits) == 1:  # NumPy would give up the GIL to copy this
            logits = np.frombuffer(bytearray(step.logits[0].data), np.float32)[None]
        else:
            logits = step.logits.copy()
        if len(logits) <= _SMALL_STEP:
            self._idle[shape] = step
        return logits

    def _record(self, shape: Shape) -> _Step:
        for age, old in enumerate(reversed(list(self._idle)), 1):
            if age >= _SMALL_STEPS_KEPT or min(sum(old.counts), sum(shape.counts)) > _SMALL_STEP:
                with suppress(KeyError):
                    del self._idle[old]
        plan, batch = Plan(self.threads), Batch(shape)
        return _Step(plan, batch, self.decoder.forward(plan, batch))
