"""Which examples each step gets, and at what learning rate. Both follow from the step's number, so a run can go on."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.integers import ceil_div


@lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Schedule(NamedTuple):
    """Steps and epochs are counted from 1."""

    examples: int
    batch_size: int
    steps: int
    warmup: int  # steps
    peak_rate: float
    final_share: float  # of that rate
    seed: int

    @property
    def steps_in_epoch(self) -> int:
        return ceil_div(self.examples, self.batch_size)

    def epoch(self, step: int) -> int:
        return ceil_div(step, self.steps_in_epoch)

    def batch(self, step: int) -> list[int]:
        """An epoch has each example once, so its last batch may be short."""
        start = (step - 1) % self.steps_in_epoch * self.batch_size
        return shuffled(self.examples, self.seed, self.epoch(step))[start : start + self.batch_size].tolist()

    def learning_rate(self, step: int) -> float:
        """Up along a straight line, since AdamW's first estimates are poor, and then down along half a cosine."""
        if step <= self.warmup:
            return self.peak_rate * step / self.warmup
        top = max(self.warmup, 1)
        along = (step - top) / max(self.steps - top, 1)
        height = (1 + math.cos(math.pi * along)) / 2
        return self.peak_rate * (self.final_share + (1 - self.final_share) * height)
