"""Rotary position embedding."""

from dataclasses import dataclass
from math import ceil, floor, log, pi
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.batch import Batch
from qcandle.backends.cpu.plan import Plan
from qcandle.kernels.maths import fma
from qcandle.kernels.vector import Vec, concatenate


class Yarn(NamedTuple):
    """Pairs that turn more than `fast` times in the original context keep their speed; below `slow` they are scaled."""

    original_length: int
    fast: float
    slow: float


@dataclass(frozen=True)
class RopeConfig:
    dimensions: int  # the first so many of each head
    base: float
    half_split: bool = False  # a dimension's partner is half-way along, not next to it
    scale: float = 1.0  # positions are divided by it
    yarn: Yarn | None = None
    magnitude: float = 1.0

    def frequencies(self) -> NDArray[np.float64]:
        """Radians per position, for each pair."""
        pair = np.arange(self.dimensions // 2)
        plain = self.base ** (-pair / len(pair))
        scaled_share = np.ones(len(pair))
        if self.yarn:
            fast, slow = (
                len(pair) * log(self.yarn.original_length / (2 * pi * n)) / log(self.base) for n in self.yarn[1:]
            )
            first = max(0, floor(fast))
            last = min(self.dimensions - 1, ceil(slow))
            scaled_share = np.clip((pair - first) / max(0.001, last - first), 0, 1)
        return np.asarray(plain * (1 - scaled_share + scaled_share / self.scale))


@dataclass(frozen=True, eq=False)
class Rope:
    config: RopeConfig
    divisors: NDArray[
        np.float32
    ]  # (2, pairs): of the frequencies, in a context of up to `short_limit` and a longer one
    short_limit: int

    def turns(self, plan: Plan, batch: Batch) -> NDArray[np.float32]:
        """(tokens, dimensions): each pair's cosine and sine, kept up to date as the batch is filled."""

        def table() -> NDArray[np.float32]:
            exponents = 1j * self.config.frequencies() / self.divisors
            turns = np.zeros((batch.tokens, exponents.shape[1]), np.complex64)

            def update(batch: Batch) -> None:
                for rows, capacity in zip(batch.rows, batch.capacities, strict=True):
                    angles = batch.positions[rows, None] * exponents[int(capacity > self.short_limit)]
                    turns[rows] = np.exp(angles) * self.config.magnitude

            batch.on_fill.append(update)
            return turns.view(np.float32)

        return plan.once(self, table)


def rotate(head: Vec, turns: Vec, half_split: bool) -> Vec:
    """Inside a kernel: turn each pair of the head's first dimensions."""
    lane = np.arange(turns.lanes)
    half = turns.lanes // 2
    pair, is_second = (lane % half, lane // half) if half_split else (lane // 2, lane % 2)
    partner = (lane + half) % turns.lanes if half_split else lane ^ 1
    turned = fma(head[lane], turns[2 * pair], head[partner] * (turns[2 * pair + 1] * (2.0 * is_second - 1)))
    return turned if turns.lanes == head.lanes else concatenate([turned, head[turns.lanes :]])
