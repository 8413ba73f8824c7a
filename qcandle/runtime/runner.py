"""Running a decoder: each shape of step is recorded once, and then replayed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.batch import Batch, Reading, Result, Shape
from qcandle.backends.cpu.plan import Plan
from qcandle.kernels import compiler
from qcandle.models.decoder import Decoder
from qcandle.progress import Progress

_SMALL_STEP = 32  # tokens. Only one larger step is kept, since its buffers are large.
_STEPS_KEPT = 16


class _Step(NamedTuple):
    plan: Plan
    batch: Batch
    results: NDArray[np.float32]


class Runner:
    def __init__(self, decoder: Decoder, threads: int, progress: Progress) -> None:
        self.decoder = decoder
        self.threads = threads
        self.progress = progress
        self._idle: dict[Shape, _Step] = {}  # least recently used first. A thread takes a step out to run it.

    def step(self, readings: Sequence[Reading], result: Result) -> NDArray[np.float32]:
        """Read the tokens into their caches, and return the wanted rows, one text's after another's."""
        shape = Shape.of(readings, result)
        step = self._idle.pop(shape, None) or self._record(shape)
        step.batch.fill(readings)
        ends = [reading.cache.length + len(reading.ids) for reading in readings]
        for reading in readings:
            reading.cache.length = -1
        step.plan.run()
        for reading, end in zip(readings, ends, strict=True):
            reading.cache.length = end
        if step.results.size and step.results.flags.c_contiguous:  # NumPy would give up the GIL to copy it
            results = np.frombuffer(bytearray(step.results.data), np.float32).reshape(step.results.shape)
        else:
            results = step.results.copy()
        self._idle[shape] = step
        return results

    def prepare(self, readings: Sequence[Reading]) -> None:
        """Record such a step now, and compile what it needs."""
        shape = Shape.of(readings, "logits")
        if shape not in self._idle:
            self._idle[shape] = self._record(shape)

    def _record(self, shape: Shape) -> _Step:
        for age, old in enumerate(reversed(list(self._idle)), 1):
            if age >= _STEPS_KEPT or min(sum(old.counts), sum(shape.counts)) > _SMALL_STEP:
                self._idle.pop(old, None)
        plan = Plan(self.threads)
        batch = Batch(shape)
        with compiler.reporting(self.progress):
            return _Step(plan, batch, self.decoder.forward(plan, batch))
