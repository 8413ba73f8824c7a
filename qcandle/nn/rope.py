"""Rotary position embedding."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.maths import fma
from qcandle.cpu.plan import Plan
from qcandle.cpu.vector import Vec, concatenate
from qcandle.nn.batch import Batch


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: NDArray[np.float64]  # radians per position, for each pair of dimensions

    def turns(self, plan: Plan, batch: Batch) -> NDArray[np.float32]:
        """(tokens, dimensions): each pair's cosine and sine, kept up to date as the batch is filled."""

        def table() -> NDArray[np.float32]:
            turns, exponents = np.zeros((batch.tokens, len(self.frequencies)), np.complex64), 1j * self.frequencies
            batch.on_fill.append(lambda: np.copyto(turns, np.exp(batch.positions[:, None] * exponents)))
            return turns.view(np.float32)

        return plan.once(self, table)


def rotate(head: Vec, turns: Vec) -> Vec:
    """Inside a kernel: turn adjacent pairs of the head's first dimensions."""
    lane = np.arange(turns.lanes)
    cosines, sines = turns[lane & ~1], turns[lane | 1] * np.where(lane % 2, 1.0, -1.0)
    turned = fma(head[lane], cosines, head[lane ^ 1] * sines)
    return turned if turns.lanes == head.lanes else concatenate([turned, head[turns.lanes :]])
