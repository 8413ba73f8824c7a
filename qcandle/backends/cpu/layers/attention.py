"""Causal grouped-query attention, as three jobs: write the cache, attend to its segments, merge them."""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.batch import Batch
from qcandle.backends.cpu.cache import SEGMENT, Heads, cached_head, segments_in
from qcandle.backends.cpu.layers.norm import Norm, normalized_head
from qcandle.backends.cpu.layers.rope import Rope, rotate
from qcandle.backends.cpu.layers.softmax import MOST_ROWS, Query, attend_segment, clear, merge, partial_dtype
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Activations, activations, put_group, token_units, unit_tokens
from qcandle.kernels.control import loop, when
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import clip, maximum, minimum, sigmoid, to_half
from qcandle.kernels.memory import local, span
from qcandle.kernels.vector import Vec
from qcandle.quant.format import GROUP

_FEW_TOKENS = 4  # up to here there are too few queries to share out, so threads share out the keys
_TILES_IN_UNIT = 8  # that take turns with a segment while it is in cache
_LARGEST_HALF = 65504.0
_NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class Attention:
    """All that one layer's attention depends on, besides its projections."""

    slot: int  # its place among the layers of the cache
    heads: Heads
    scale: float
    rope: Rope | None = None
    window: int | None = None  # positions that a query sees, its own among them
    cap: float | None = None  # scores are softly capped at it
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    sharpening: tuple[float, int] = (0.0, 1)  # (b, n): queries grow by b * log(1 + position // n)

    def scales(self, plan: Plan, batch: Batch) -> NDArray[np.float32]:
        """Of each token's queries."""

        def table() -> NDArray[np.float32]:
            scales = np.full(batch.tokens, self.scale, np.float32)
            (growth, period) = self.sharpening
            if growth:
                batch.on_fill.append(
                    lambda batch: np.copyto(scales, self.scale * (1 + growth * np.log1p(batch.positions // period)))
                )
            return scales

        return plan.once((self.scale, self.sharpening), table)


class _Text(NamedTuple):
    """One text's share of a layer, as the kernels see it."""

    q: Any
    place: Any
    slot: Any
    window: Any

    def first_segment(self, token: Vec) -> Vec:
        return maximum(self.place.start[0] + token - self.window + 1, 0) // SEGMENT

    def end_segment(self, token: Vec) -> Vec:
        return segments_in(self.place.start[0] + token + 1)


class _Preparation(NamedTuple):
    query_norm: Any
    key_norm: Any
    turns: Any
    scales: Any


@kernel
def _write(
    unit: Vec, /, text: _Text, k: Any, v: Any, by: _Preparation, *, heads: Heads, rotated: int, half_split: bool
) -> None:
    """Prepare the queries where they are. Prepare the keys, and put them and the values in the cache."""
    head = unit % heads.key_value
    size = heads.size
    q = text.q
    for token in loop(*unit_tokens(unit // heads.key_value, q.shape[0])):

        def prepared(x: Any, index: Vec, norm: Norm | None) -> Vec:
            vector = normalized_head(x[token, span(index * size, size)], norm)
            return rotate(vector, by.turns[token, span(0, rotated)], half_split) if rotated else vector

        for query in loop(head * heads.group, (head + 1) * heads.group):
            q[token, span(query * size, size)] = prepared(q, query, by.query_norm) * by.scales[token]
        position = text.place.start[0] + token
        key = prepared(k, head, by.key_norm)
        value = v[token, span(head * size, size)]
        cached = cached_head(text.place.table[0], position // SEGMENT, text.slot, head, heads)
        column = local(np.float16, size)
        column[:], cached.values[position % SEGMENT, :] = (
            to_half(clip(x, -_LARGEST_HALF, _LARGEST_HALF)) for x in (key, value)
        )
        for dimension in loop(size):
            cached.keys[dimension, position % SEGMENT] = column[dimension]


@kernel
def _attend(
    unit: Vec, /, text: _Text, cap: Vec | None, partials: Any, parts: Vec, *, heads: Heads, rows: int, by_keys: bool
) -> None:
    """A key-value head's queries, a row for each token and query head, against its segments.

    With `by_keys` a unit is all rows and a part of the segments, each of which gets its own slot in `partials`.
    Otherwise it is a part of the rows and all segments, merged as they come into slot 0.
    """
    head = unit // parts
    part = unit % parts
    all_rows = text.q.shape[0] * heads.group
    first_row = part * (0 if by_keys else rows * _TILES_IN_UNIT)
    end_row = all_rows if by_keys else minimum(first_row + rows * _TILES_IN_UNIT, all_rows)
    first = text.first_segment(first_row // heads.group)
    last = text.end_segment((end_row - 1) // heads.group) - 1
    count = last + 1 - first
    share = (first + part * count // parts, first + (part + 1) * count // parts) if by_keys else (first, last + 1)

    def query(row: Vec, segment: Vec) -> Query:
        token = row // heads.group
        own = head * heads.group + row % heads.group
        newest = text.place.start[0] + token - segment * SEGMENT
        slot = partials[segment if by_keys else 0, token, own]
        return Query(text.q[token].skip(own * heads.size), newest - text.window, newest, slot)

    for segment in loop(*share):
        cached, upcoming = (
            cached_head(text.place.table[0], s, text.slot, head, heads) for s in (segment, minimum(segment + 1, last))
        )
        with when(segment.equals(first) | by_keys):
            for row in loop(first_row, end_row):
                clear(query(row, segment).partial)
        for row in loop(first_row, end_row, rows):
            attend_segment(lambda r: query(row + r, segment), minimum(rows, end_row - row), rows, cached, upcoming, cap)


@kernel
def _finish(
    unit: Vec, /, text: _Text, partials: Any, gate: Any, offset: Vec, out: Activations, *, heads: Heads, by_keys: bool
) -> None:
    """Merge the slots in ascending order, divide by the softmax's total, and round for the output projection."""
    (run, runs) = _head_runs(heads)
    mixed = text.q
    first = unit % runs * run
    end = minimum((unit % runs + 1) * run, heads.query)
    for token in loop(*unit_tokens(unit // runs, mixed.shape[0])):
        for head in loop(first, end):
            merged = partials[text.first_segment(token) if by_keys else 0, token, head]
            columns = span(head * heads.size, heads.size)
            for slot in loop(text.first_segment(token) + 1, text.end_segment(token)) if by_keys else ():
                merge(merged, partials[slot, token, head])
            values = merged.values[:] * (1.0 / merged.total[()])
            mixed[token, columns] = values if gate is None else values * sigmoid(gate[token, columns])
        for column in loop(first * heads.size, end * heads.size, GROUP):
            put_group(out, column // GROUP, offset + token, mixed[token, span(column, GROUP)])


def _head_runs(heads: Heads) -> tuple[int, int]:
    """(heads in a unit, units): whole groups of columns, and enough to be worth another thread's while."""
    whole = GROUP // gcd(GROUP, heads.size)
    run = whole * max(1, 1024 // (whole * heads.size))
    return run, -(-heads.query // run)


def attend(plan: Plan, batch: Batch, layer: Attention, *projections: NDArray[np.float32]) -> Activations:
    """The projections are q, k, v and perhaps a gate for the result, each (tokens, heads * size). q is overwritten."""
    heads = layer.heads
    rope = layer.rope
    scales = layer.scales(plan, batch)
    out = activations(plan, "mixed", batch.tokens, heads.query * heads.size)
    turns = rope.turns(plan, batch) if rope else None
    rotated, half_split = (rope.config.dimensions, rope.config.half_split) if rope else (0, False)
    writes = []
    attends = []
    finishes = []
    for index, (rows, tokens) in enumerate(zip(batch.rows, batch.shape.counts, strict=True)):
        q, k, v, gate, *_ = *(x[rows] for x in projections), None
        text = _Text(q, batch.places[index : index + 1], layer.slot, min(layer.window or _NO_WINDOW, _NO_WINDOW))
        by = _Preparation(layer.query_norm, layer.key_norm, None if turns is None else turns[rows], scales[rows])
        write = _write(text, k, v, by, heads=heads, rotated=rotated, half_split=half_split)
        writes.append((write, token_units(tokens) * heads.key_value))

        by_keys = tokens <= _FEW_TOKENS
        slots = batch.shape.segments if by_keys else 1
        partials = plan.scratch(("partials", index), partial_dtype(heads.size), slots, tokens, heads.query)
        tile = -(-heads.group // -(-heads.group // MOST_ROWS)) if tokens == 1 else MOST_ROWS
        parts = 2 * plan.threads if by_keys else -(-tokens * heads.group // (tile * _TILES_IN_UNIT))
        attends.append(
            (
                _attend(text, layer.cap, partials, parts, heads=heads, rows=tile, by_keys=by_keys),
                parts * heads.key_value,
            )
        )

        finish = _finish(text, partials, gate, rows.start, out, heads=heads, by_keys=by_keys)
        finishes.append((finish, token_units(tokens) * _head_runs(heads)[1]))
    plan.add("rope and cache", *writes)
    plan.add("attention", *attends, cost=batch.tokens * batch.shape.segments * SEGMENT * heads.query * heads.size)
    plan.add("merge attention", *finishes)
    return out
