"""Causal grouped-query attention, as three jobs: write the cache, attend to its segments, merge them."""

from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.control import loop, when
from qcandle.cpu.kernel import kernel
from qcandle.cpu.maths import clip, minimum, to_half
from qcandle.cpu.memory import local, span
from qcandle.cpu.plan import Plan
from qcandle.cpu.vector import Vec
from qcandle.nn.batch import Batch
from qcandle.nn.cache import SEGMENT, Heads, cached_head, segments_in
from qcandle.nn.rope import Rope, rotate
from qcandle.nn.softmax import MOST_ROWS, Query, attend_segment, clear, merge, partial_dtype
from qcandle.quant.activations import Activations, activations, put_group, token_units, unit_tokens
from qcandle.quant.format import GROUP

_FEW_TOKENS = 4  # up to here there are too few queries to share out, so threads share out the keys
_TILES_IN_UNIT = 8  # that take turns with a segment while it is in cache
_LARGEST_HALF = 65504.0


@kernel
def _write(
    unit: Vec, /, q: Any, k: Any, v: Any, turns: Any, place: Any, layer: Vec, scale: Vec, *, heads: Heads, rotated: int
) -> None:
    """Rotate and scale queries where they are. Rotate keys, and put them and the values in the cache."""
    head, size = unit % heads.key_value, heads.size
    for token in loop(*unit_tokens(unit // heads.key_value, q.shape[0])):
        turn, position = turns[token, span(0, rotated)], place.start[0] + token
        for query in loop(head * heads.group, (head + 1) * heads.group):
            q[token, span(query * size, size)] = rotate(q[token, span(query * size, size)], turn) * scale
        key, value = rotate(k[token, span(head * size, size)], turn), v[token, span(head * size, size)]
        cached, column = cached_head(place.table[0], position // SEGMENT, layer, head, heads), local(np.float16, size)
        column[:], cached.values[position % SEGMENT, :] = (
            to_half(clip(x, -_LARGEST_HALF, _LARGEST_HALF)) for x in (key, value)
        )
        for dimension in loop(size):
            cached.keys[dimension, position % SEGMENT] = column[dimension]


@kernel
def _attend(
    unit: Vec, /, q: Any, place: Any, layer: Vec, partials: Any, parts: Vec, *, heads: Heads, rows: int, by_keys: bool
) -> None:
    """A key-value head's queries, a row for each token and query head, against its segments.

    With `by_keys` a unit is all rows and a part of the segments, each of which gets its own slot in `partials`.
    Otherwise it is a part of the rows and all segments, merged as they come into slot 0.
    """
    head, part, start, all_rows = unit // parts, unit % parts, place.start[0], q.shape[0] * heads.group
    first_row = 0 if by_keys else part * (rows * _TILES_IN_UNIT)
    end_row = all_rows if by_keys else minimum(first_row + rows * _TILES_IN_UNIT, all_rows)
    segments = segments_in(start + (end_row - 1) // heads.group + 1)
    first, end = (part * segments // parts, (part + 1) * segments // parts) if by_keys else (0, segments)

    def query(row: Vec, segment: Vec) -> Query:
        token, own = row // heads.group, head * heads.group + row % heads.group
        slot = partials[segment if by_keys else 0, token, own]
        return Query(q[token].skip(own * heads.size), start + token - segment * SEGMENT, slot)

    for segment in loop(first, end):
        cached = cached_head(place.table[0], segment, layer, head, heads)
        upcoming = cached_head(place.table[0], minimum(segment + 1, segments - 1), layer, head, heads)
        with when(segment.equals(0) | by_keys):
            for row in loop(first_row, end_row):
                clear(query(row, segment).partial)
        for row in loop(first_row, end_row, rows):
            count = minimum(rows, end_row - row)
            attend_segment(lambda r: query(row + r, segment), count, rows, cached, upcoming)


@kernel
def _finish(
    unit: Vec, /, partials: Any, place: Any, offset: Vec, mixed: Any, out: Activations, *, heads: Heads, by_keys: bool
) -> None:
    """Merge the slots in ascending order, divide by the softmax's total, and round for the output projection."""
    run, runs = _head_runs(heads)
    first, end = unit % runs * run, minimum((unit % runs + 1) * run, heads.query)
    for token in loop(*unit_tokens(unit // runs, partials.shape[1])):
        for head in loop(first, end):
            merged = partials[0, token, head]
            for slot in loop(1, segments_in(place.start[0] + token + 1)) if by_keys else ():
                merge(merged, partials[slot, token, head])
            mixed[token, span(head * heads.size, heads.size)] = merged.values[:] * (1.0 / merged.total[()])
        for column in loop(first * heads.size, end * heads.size, GROUP):
            put_group(out, column // GROUP, offset + token, mixed[token, span(column, GROUP)])


def _head_runs(heads: Heads) -> tuple[int, int]:
    """(heads in a unit, units): whole groups of columns, and enough to be worth another thread's while."""
    whole = GROUP // gcd(GROUP, heads.size)
    run = whole * max(1, 1024 // (whole * heads.size))
    return run, -(-heads.query // run)


def attention(plan: Plan, batch: Batch, layer: int, heads: Heads, rope: Rope, *qkv: NDArray[np.float32]) -> Activations:
    """q, k and v are (tokens, heads * size), as the projections left them. q is overwritten."""
    out, turns = activations(plan, "attended", batch.tokens, heads.query * heads.size), rope.turns(plan, batch)
    writes, attends, finishes = [], [], []
    for text, (rows, tokens) in enumerate(zip(batch.rows, batch.shape.counts, strict=True)):
        (q, k, v), place, by_keys = (x[rows] for x in qkv), batch.places[text : text + 1], tokens <= _FEW_TOKENS
        write = _write(q, k, v, turns[rows], place, layer, heads.size**-0.5, heads=heads, rotated=turns.shape[1])
        writes.append((write, token_units(tokens) * heads.key_value))

        slots = batch.shape.segments if by_keys else 1
        partials = plan.scratch(("partials", text), partial_dtype(heads.size), slots, tokens, heads.query)
        tile = -(-heads.group // -(-heads.group // MOST_ROWS)) if tokens == 1 else MOST_ROWS
        parts = 2 * plan.threads if by_keys else -(-tokens * heads.group // (tile * _TILES_IN_UNIT))
        attend = _attend(q, place, layer, partials, parts, heads=heads, rows=tile, by_keys=by_keys)
        attends.append((attend, parts * heads.key_value))

        finish = _finish(partials, place, rows.start, q, out, heads=heads, by_keys=by_keys)
        finishes.append((finish, token_units(tokens) * _head_runs(heads)[1]))
    plan.add("rope and cache", *writes)
    plan.add("attention", *attends, cost=batch.tokens * batch.shape.segments * SEGMENT * heads.query * heads.size)
    plan.add("merge attention", *finishes)
    return out
