"""The tokens of one step: some from each of several texts, laid end to end."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from qcandle.backends.cpu.cache import Cache, segments_in

Result = Literal["logits", "embeddings", "hidden states"]
_PLACE = np.dtype([("start", "i8"), ("table", "i8"), ("state", "i8")])  # a text's first new position, and its cache
_FEWEST_SEGMENTS = 16


class Reading(NamedTuple):
    """New tokens of one text, and for how many of the last of them results are wanted."""

    cache: Cache
    ids: Sequence[int]
    outputs: int
    capacity: int  # of its context


class Shape(NamedTuple):
    """All that a plan depends on. Steps of one shape replay one plan."""

    counts: tuple[int, ...]
    outputs: tuple[int, ...]
    result: Result
    segments: int  # no text has more

    @classmethod
    def of(cls, readings: Sequence[Reading], result: Result) -> "Shape":
        needed = max(segments_in(reading.cache.length + len(reading.ids)) for reading in readings)
        counts = tuple(len(r.ids) for r in readings)
        outputs = tuple(r.outputs for r in readings)
        return cls(counts, outputs, result, max(_FEWEST_SEGMENTS, 1 << (needed - 1).bit_length()))


class Batch:
    """The buffers through which a recorded plan learns each step's tokens and positions."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.tokens = sum(shape.counts)
        self.ids, self.positions = np.zeros((2, self.tokens), np.int64)
        self.places = np.zeros(len(shape.counts), _PLACE)
        self.capacities = list[int]()
        ends = list(accumulate(shape.counts))
        self.rows = [slice(end - count, end) for end, count in zip(ends, shape.counts, strict=True)]
        self.output_rows = [row for end, n in zip(ends, shape.outputs, strict=True) for row in range(end - n, end)]
        self.on_fill: list[Callable[[Batch], None]] = []

    def fill(self, readings: Sequence[Reading]) -> None:
        for index, (rows, (cache, ids, _, _)) in enumerate(zip(self.rows, readings, strict=True)):
            cache.reserve(cache.length + len(ids))
            self.ids[rows] = ids
            self.positions[rows] = range(cache.length, cache.length + len(ids))
            self.places[index] = cache.length, *cache.addresses
        self.capacities[:] = [reading.capacity for reading in readings]
        for update in self.on_fill:
            update(self)
