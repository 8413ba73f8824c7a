"""The one way in which prompt and generation rates are measured, for qcandle and for its peers."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    depth: int = 0  # tokens that are read first, untimed
    prompt: int = 512
    generated: int = 64

    def ids(self, vocabulary_size: int) -> tuple[list[int], list[int], list[int]]:
        ids = np.random.default_rng(0).integers(0, vocabulary_size, sum(self)).tolist()
        return ids[: self.depth], ids[self.depth : self.depth + self.prompt], ids[self.depth + self.prompt :]


class Rates(NamedTuple):
    """Tokens per second."""

    prompt: float
    generation: float


def measure(feed: Callable[[list[int]], object], workload: Workload, vocabulary_size: int) -> Rates:
    """`feed` reads tokens into a context that starts empty, and makes the last one's logits."""
    earlier, prompt, generated = workload.ids(vocabulary_size)
    if earlier:
        feed(earlier)
    start = time.perf_counter()
    feed(prompt)
    middle = time.perf_counter()
    for token in generated:
        feed([token])
    return Rates(len(prompt) / (middle - start), len(generated) / (time.perf_counter() - middle))
