"""Causal attention to whole texts that lie end to end, forward and backward, in float32 and with no cache.

No matrix of scores is kept: the forward pass leaves the log of each softmax's total, from which the backward pass
makes any share again. It does so twice, by tiles of queries and by tiles of keys. That way each number has one writer
and one order of summation. Scores and logs are in powers of 2.
"""

from math import log
from typing import NamedTuple

import numpy as np

from qcandle.backends.cpu.layers.lanes import TILE, Turned
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import token_units, unit_tokens
from qcandle.backends.cpu.training.sight import BLOCK, Sight, tile_units, unit_tiles
from qcandle.graph.operations import Attend
from qcandle.integers import round_up
from qcandle.kernels.arguments import Indices, Integer, Real, Rows, Vector
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma, maximum, small_power_of_two, soft_cap, total
from qcandle.kernels.memory import local, span
from qcandle.kernels.vector import Operand, Vec, constant, where

_LOG2_E = 1 / log(2)
_HIDDEN = -1e30
_NO_PEAK = -1e29  # above _HIDDEN, so that a wholly hidden block has no weight
_NEGLIGIBLE = -40.0  # a smaller share counts as none, or its products with small gradients would be slow subnormals
_ROOM_STEP = 128  # heads whose sizes round up alike share their machine code


class Attending(NamedTuple):
    queries: Rows  # as `new_rows` makes them, and already rotated
    keys: Rows
    values: Rows
    firsts: Indices  # for each row, the first of its text,
    ends: Indices  # and the one after the last
    scales: Vector  # for each row, `Attend.scale` times its sharpening
    sinks: Vector | None


class _Heads(NamedTuple):
    query: Integer
    group: Integer  # query heads that share one key-value head
    size: Integer
    value_size: Integer
    cap: Real | None

    def score(self, match: Vec, scale: Vec) -> Vec:
        """`match` is the dot product of a query and a key."""
        score = match * (scale * _LOG2_E)
        return score if self.cap is None else soft_cap(score, self.cap)

    def slope(self, score: Vec, scale: Vec) -> Vec:
        """Of the score in powers of e, by its match."""
        if self.cap is None:
            return scale
        tanh = score * (1.0 / self.cap)
        return scale * (1.0 - tanh * tanh)

    def log_total_column(self, head: Vec) -> Vec:
        return self.query * self.value_size + head


def _weight(score: Vec) -> Vec:
    """2**score, for a score up to 0."""
    return where(score < _NEGLIGIBLE, 0.0, small_power_of_two(score))


def _log2(x: Vec) -> Vec:
    """Of a positive number: its exponent, and the series log(m) = 2 atanh((m - 1) / (m + 1)) for the rest."""
    exponent = (x.view(np.int32) >> 23) - 127
    mantissa = (x.view(np.int32) - (exponent << 23)).view(np.float32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series: Operand = 0.0
    for odd in range(13, 0, -2):
        series = fma(series, ratio * ratio, 2 * _LOG2_E / odd)
    return fma(series, ratio, exponent.astype(np.float32))


@kernel
def _attend(unit: Vec, /, inputs: Attending, heads: _Heads, sight: Sight, out: Rows, *, room: int) -> None:
    queries = Turned(heads.size, room)
    mixed = Turned(heads.value_size, room)
    weights = local(np.float32, BLOCK, TILE)
    for head, tile in unit_tiles(unit, sight):
        keys = inputs.keys.skip(0, head // heads.group * heads.size)
        values = inputs.values.skip(0, head // heads.group * heads.value_size)
        scales = tile.gather(inputs.scales)
        queries.read(inputs.queries.skip(0, head * heads.size), tile.rows)
        mixed.clear()

        # The softmax so far: the highest score, and the sum of 2**(score - peak). A sink is its first score.
        peak = Variable(constant(_NO_PEAK, np.float32, TILE))
        weight_sum = Variable(constant(0, np.float32, TILE))
        if inputs.sinks is not None:
            peak.value = maximum(_NO_PEAK, inputs.sinks[head] * _LOG2_E)
            weight_sum.value = 1.0

        for first, count in tile.blocks():
            queries.dot(keys.skip(first), count, weights)
            old_peak = peak.value
            for key in loop(count):
                weights[key, :] = where(tile.meets(first + key), heads.score(weights[key, :], scales), _HIDDEN)
                peak.value = maximum(peak.value, weights[key, :])
            fading = _weight(old_peak - peak.value)
            weight_sum.value *= fading
            for key in loop(count):
                weights[key, :] = _weight(weights[key, :] - peak.value)
                weight_sum.value += weights[key, :]
            mixed.mix(values.skip(first), count, weights, fading)

        mixed.write(out.skip(0, head * heads.value_size), tile.rows, 1.0 / weight_sum.value)
        tile.scatter(out, heads.log_total_column(head), peak.value + _log2(weight_sum.value))


@kernel
def _clear_padding(unit: Vec, /, out: Rows, width: Integer) -> None:
    for token in loop(*unit_tokens(unit, out.shape[0])):
        for column in loop(width, out.shape[1]):
            out[token, column] = 0.0


class _Back(NamedTuple):
    out: Rows
    g: Rows
    means: Rows  # (tokens, query heads): the mean of the shares' gradients, weighted by the shares. It is g . out.
    for_queries: Rows
    for_keys: Rows
    for_values: Rows
    for_sinks: Rows


@kernel
def _means_and_sinks(unit: Vec, /, heads: _Heads, sinks: Vector | None, back: _Back) -> None:
    for token in loop(*unit_tokens(unit, back.g.shape[0])):
        for head in loop(heads.query):
            sums = Variable(constant(0, np.float32, TILE))
            for start in loop(0, heads.value_size, TILE):
                columns = span(head * heads.value_size + start, TILE)
                is_own = constant(np.arange(TILE), np.int32) < (heads.value_size - start).astype(np.int32)
                sums.value += where(is_own, back.g[token, columns], 0.0) * where(is_own, back.out[token, columns], 0.0)
            mean = total(sums.value)
            back.means[token, head] = mean
            if sinks is None:
                back.for_sinks[token, head] = 0.0
            else:
                share = _weight(sinks[head] * _LOG2_E - back.out[token, heads.log_total_column(head)])
                back.for_sinks[token, head] = -share * mean  # a sink has no value, so its share has no gradient


@kernel
def _for_queries(unit: Vec, /, inputs: Attending, heads: _Heads, sight: Sight, back: _Back, *, room: int) -> None:
    queries = Turned(heads.size, room)
    g = Turned(heads.value_size, room)
    for_queries = Turned(heads.size, room)
    matches = local(np.float32, BLOCK, TILE)
    for_shares = local(np.float32, BLOCK, TILE)
    for_matches = for_shares  # each takes the other's place
    for head, tile in unit_tiles(unit, sight):
        keys = inputs.keys.skip(0, head // heads.group * heads.size)
        values = inputs.values.skip(0, head // heads.group * heads.value_size)
        scales = tile.gather(inputs.scales)
        log_totals = tile.gather(back.out, heads.log_total_column(head))
        means = tile.gather(back.means, head)
        queries.read(inputs.queries.skip(0, head * heads.size), tile.rows)
        g.read(back.g.skip(0, head * heads.value_size), tile.rows)
        for_queries.clear()

        for first, count in tile.blocks():
            queries.dot(keys.skip(first), count, matches)
            g.dot(values.skip(first), count, for_shares)
            for key in loop(count):
                scores = heads.score(matches[key, :], scales)
                shares = where(tile.meets(first + key), _weight(scores - log_totals), 0.0)
                for_matches[key, :] = shares * (for_shares[key, :] - means) * heads.slope(scores, scales)
            for_queries.mix(keys.skip(first), count, for_matches)

        for_queries.write(back.for_queries.skip(0, head * heads.size), tile.rows)


@kernel
def _for_memory(unit: Vec, /, inputs: Attending, heads: _Heads, sight: Sight, back: _Back, *, room: int) -> None:
    keys = Turned(heads.size, room)
    values = Turned(heads.value_size, room)
    for_keys = Turned(heads.size, room)
    for_values = Turned(heads.value_size, room)
    matches = local(np.float32, BLOCK, TILE)
    for_shares = local(np.float32, BLOCK, TILE)
    shares = matches  # each takes the other's place
    for_matches = for_shares
    for shared, tile in unit_tiles(unit, sight, of_keys=True):
        keys.read(inputs.keys.skip(0, shared * heads.size), tile.rows)
        values.read(inputs.values.skip(0, shared * heads.value_size), tile.rows)
        for_keys.clear()
        for_values.clear()

        for head in loop(shared * heads.group, (shared + 1) * heads.group):
            queries = inputs.queries.skip(0, head * heads.size)
            g = back.g.skip(0, head * heads.value_size)
            for first, count in tile.blocks():
                keys.dot(queries.skip(first), count, matches)
                values.dot(g.skip(first), count, for_shares)
                for query in loop(count):
                    row = first + query
                    scale = inputs.scales[row]
                    scores = heads.score(matches[query, :], scale)
                    log_total = back.out[row, heads.log_total_column(head)]
                    shares[query, :] = where(tile.meets(row), _weight(scores - log_total), 0.0)
                    for_scores = shares[query, :] * (for_shares[query, :] - back.means[row, head])
                    for_matches[query, :] = for_scores * heads.slope(scores, scale)
                for_keys.mix(queries.skip(first), count, for_matches)
                for_values.mix(g.skip(first), count, shares)

        for_keys.write(back.for_keys.skip(0, shared * heads.size), tile.rows)
        for_values.write(back.for_values.skip(0, shared * heads.value_size), tile.rows)


def _heads_of(settings: Attend) -> _Heads:
    heads = settings.heads
    cap = settings.cap * _LOG2_E if settings.cap else None
    return _Heads(heads.query, heads.group, heads.size, heads.value_size, cap)


def _sight_of(settings: Attend, inputs: Attending) -> Sight:
    tokens = len(inputs.queries)  # a window or a chunk that is as long hides nothing
    window = min(settings.window or tokens, tokens)
    return Sight(inputs.firsts[:tokens], inputs.ends[:tokens], window, window if settings.chunked else tokens)


def _product_cost(settings: Attend, sight: Sight) -> float:
    """Of one product of all queries and keys, if the rows are one text."""
    return settings.heads.query * settings.heads.size * len(sight.firsts) * sight.window / 2


def attend(plan: Plan, settings: Attend, inputs: Attending, out: Rows) -> None:
    """`out` gets the heads' results, and after them a column for each head with the log of its softmax's total."""
    tokens = len(out)
    heads = _heads_of(settings)
    sight = _sight_of(settings, inputs)
    room = round_up(heads.size, _ROOM_STEP)
    plan.add(
        "attention",
        (_attend(inputs, heads, sight, out, room=room), tile_units(tokens, heads.query)),
        (_clear_padding(out, heads.query * (heads.value_size + 1)), token_units(tokens)),
        cost=2 * _product_cost(settings, sight),
    )


def attend_back(plan: Plan, settings: Attend, inputs: Attending, out: Rows, g: Rows, every: Rows) -> None:
    """`out` is as `attend` left it. `every` gets the gradients side by side, as `AttendBack` says."""
    tokens = len(out)
    heads = _heads_of(settings)
    sight = _sight_of(settings, inputs)
    room = round_up(heads.size, _ROOM_STEP)
    shared = settings.heads.key_value
    widths = [heads.query * heads.size, shared * heads.size, shared * heads.value_size, heads.query]
    *parts, _ = np.split(every, np.cumsum(widths), axis=1)
    means = plan.scratch("attention's means", np.dtype(np.float32), tokens, heads.query)
    back = _Back(out, g, means, *parts)
    plan.add(
        "attention's means",
        (_means_and_sinks(heads, inputs.sinks, back), token_units(tokens)),
        (_clear_padding(every, sum(widths)), token_units(tokens)),
    )
    plan.add(
        "attention back",
        (_for_memory(inputs, heads, sight, back, room=room), tile_units(tokens, shared)),
        (_for_queries(inputs, heads, sight, back, room=room), tile_units(tokens, heads.query)),
        cost=7 * _product_cost(settings, sight),
    )
