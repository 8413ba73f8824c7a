"""Rotary position embedding: how fast each pair of a head's dimensions turns."""

from dataclasses import dataclass
from math import ceil, floor, log, pi
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Yarn(NamedTuple):
    """Pairs that turn more than `fast` times in the original context keep their speed; below `slow` they are scaled."""

    original_length: int
    fast: float
    slow: float
    whole_pairs: bool = True  # the blend between the two begins and ends at a pair


@dataclass(frozen=True)
class RopeConfig:
    dimensions: int  # the first so many of each head
    base: float
    half_split: bool = False  # a dimension's partner is half-way along, not next to it
    scale: float = 1.0  # positions are divided by it
    yarn: Yarn | None = None
    magnitude: float = 1.0
    takes_factors: bool = True  # those of `Rope`, if the file has them

    def frequencies(self) -> NDArray[np.float64]:
        """Radians per position, for each pair."""
        pair = np.arange(self.dimensions // 2)
        plain = self.base ** (-pair / len(pair))
        scaled_share = np.ones(len(pair))
        if self.yarn:
            first, last = (
                len(pair) * log(self.yarn.original_length / (2 * pi * turns)) / log(self.base)
                for turns in (self.yarn.fast, self.yarn.slow)
            )
            if self.yarn.whole_pairs:
                first = floor(first)
                last = ceil(last)
            first = max(0, first)
            last = min(self.dimensions - 1, last)
            scaled_share = np.clip((pair - first) / max(0.001, last - first), 0, 1)
        return np.asarray(plain * (1 - scaled_share + scaled_share / self.scale))


@dataclass(frozen=True, eq=False)
class Rope:
    """A file may slow the pairs further: by one set of factors in a short context, and another in a long one."""

    config: RopeConfig
    short_frequencies: NDArray[np.float64]
    long_frequencies: NDArray[np.float64]
    short_limit: int

    def frequencies(self, capacity: int) -> NDArray[np.float64]:
        """In a context that can hold `capacity` tokens."""
        return self.long_frequencies if capacity > self.short_limit else self.short_frequencies
