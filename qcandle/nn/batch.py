"""The tokens of one step: some from each of several texts, laid end to end."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.control import loop
from qcandle.cpu.kernel import kernel
from qcandle.cpu.memory import span
from qcandle.cpu.plan import Plan
from qcandle.cpu.vector import Vec
from qcandle.nn.cache import KeyValueCache, segments_in
from qcandle.quant.activations import Activations, activations, float_rows, put_group
from qcandle.quant.format import GROUP
from qcandle.quant.formats.floats import F32
from qcandle.quant.matrix import Matrix, expand_rows

PLACE = np.dtype([("start", "i8"), ("table", "i8")])  # a text's first new position, and its cache's segments


class Reading(NamedTuple):
    """New tokens of one text, and for how many of the last of them logits are wanted."""

    cache: KeyValueCache
    start: int
    ids: Sequence[int]
    outputs: int


class Shape(NamedTuple):
    """All that a plan depends on. Steps of one shape replay one plan."""

    counts: tuple[int, ...]
    outputs: tuple[int, ...]
    segments: int  # no text has more

    @classmethod
    def of(cls, readings: Sequence[Reading]) -> "Shape":
        needed = max(segments_in(reading.start + len(reading.ids)) for reading in readings)
        counts, outputs = tuple(len(r.ids) for r in readings), tuple(r.outputs for r in readings)
        return cls(counts, outputs, max(16, 1 << (needed - 1).bit_length()))


class Batch:
    """The buffers through which a recorded plan learns each step's tokens and positions."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.tokens = shape, sum(shape.counts)
        self.ids, self.positions = np.zeros((2, self.tokens), np.int64)
        self.places = np.zeros(len(shape.counts), PLACE)
        ends = list(accumulate(shape.counts))
        self.rows = [slice(end - count, end) for end, count in zip(ends, shape.counts, strict=True)]
        self.output_rows = [row for end, n in zip(ends, shape.outputs, strict=True) for row in range(end - n, end)]
        self.on_fill: list[Callable[[], None]] = []

    def fill(self, readings: Sequence[Reading]) -> None:
        for index, (rows, (cache, start, ids, _)) in enumerate(zip(self.rows, readings, strict=True)):
            cache.reserve(start + len(ids))
            self.ids[rows], self.positions[rows] = ids, range(start, start + len(ids))
            self.places[index] = start, cache.table
        for update in self.on_fill:
            update()


def embed(plan: Plan, batch: Batch, embeddings: Matrix) -> NDArray[np.float32]:
    x = float_rows(plan, "residual", batch.tokens, embeddings.columns)
    expand_rows(plan, embeddings, batch.ids, x)
    return x


@kernel
def _take(index: Vec, /, x: Any, attended: Activations, rows: Any, x_out: Any, attended_out: Activations) -> None:
    row = rows[index]
    for column in loop(0, x.shape[1], GROUP):
        x_out[index, span(column, GROUP)] = x[row, span(column, GROUP)]
    for group in loop(attended.floats.shape[0]):
        put_group(attended_out, group, index, attended.floats[group, row, span(0, GROUP)])


def keep_outputs(
    plan: Plan, batch: Batch, x: NDArray[np.float32], attended: Activations
) -> tuple[NDArray[np.float32], Activations]:
    """Only the rows whose logits are wanted."""
    count = len(batch.output_rows)
    if count == batch.tokens:
        return x, attended
    x_out = float_rows(plan, "kept residual", count, x.shape[1])
    attended_out = activations(plan, "kept", count, len(attended.form_for(F32())) * GROUP)
    plan.add("keep outputs", (_take(x, attended, np.array(batch.output_rows, np.int64), x_out, attended_out), count))
    return x_out, attended_out
