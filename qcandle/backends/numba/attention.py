"""Attention: each token asks a question of all that came before it. Here arrays are (tokens, heads, head size)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qcandle.backends.numba.compiling import Floats, Integers, njit
from qcandle.backends.numba.layers import soft_cap, soft_cap_slope, softmax, softmax_back
from qcandle.graph.operations import Attend
from qcandle.graph.values import Parameter


def in_heads(x: Floats, size: int) -> Floats:
    """(tokens, heads * size) as (tokens, heads, size)"""
    return x.reshape(len(x), x.shape[1] // size, size)


@njit
def rotate(x: Floats, start: int, frequencies: Floats, magnitude: float, half_split: bool) -> Floats:
    """Rotary positions: take a head's numbers in pairs, as points in a plane, and turn each by position * frequency.

    The dot product of a turned query and a turned key then depends only on how far apart their tokens are. Dimensions
    beyond the pairs stay as they are.
    """
    tokens, heads, _ = x.shape
    pairs = len(frequencies)
    out = x.copy()
    for token in range(tokens):
        for pair in range(pairs):
            angle = (start + token) * frequencies[pair]
            cos = np.cos(angle) * magnitude
            sin = np.sin(angle) * magnitude
            i, j = (pair, pairs + pair) if half_split else (2 * pair, 2 * pair + 1)
            for head in range(heads):
                out[token, head, i] = x[token, head, i] * cos - x[token, head, j] * sin
                out[token, head, j] = x[token, head, i] * sin + x[token, head, j] * cos
    return out


@njit
def rotate_back(g: Floats, frequencies: Floats, magnitude: float, half_split: bool) -> Floats:
    """Turn the other way."""
    return rotate(g, 0, -frequencies, magnitude, half_split)


@njit
def scores_of(query: Floats, keys: Floats, scale: float) -> Floats:
    """How well one query matches each of (positions, size) keys."""
    scores = np.zeros(len(keys))
    for position in range(len(keys)):
        for i in range(len(query)):
            scores[position] += query[i] * keys[position, i]
    return scores * scale


@njit
def attend(
    queries: Floats,
    keys: Floats,
    values: Floats,
    scales: Floats,
    firsts: Integers,
    ends: Integers,
    cap: float,
    sinks: Floats,
) -> Floats:
    """Each query is compared with the keys, and gets a mean of their values, weighted by how well they matched.

    A token sees the positions from its entry in `firsts` to that in `ends`. Several query heads may share one head of
    keys and values, which makes the cache smaller. A `cap` of 0 is none. A head's sink is one more score, which lets it
    look at nothing; minus infinity is none.
    """
    tokens, heads, _ = queries.shape
    group = heads // keys.shape[1]
    out = np.zeros((tokens, heads, values.shape[2]))
    for token in range(tokens):
        first = firsts[token]
        end = ends[token]
        for head in range(heads):
            scores = scores_of(queries[token, head], keys[first:end, head // group], scales[token])
            if cap:
                scores = soft_cap(scores, cap)
            shares = softmax(np.append(scores, sinks[head]))
            for position in range(first, end):
                for i in range(values.shape[2]):
                    out[token, head, i] += shares[position - first] * values[position, head // group, i]
    return out


@njit
def attend_back(
    queries: Floats,
    keys: Floats,
    values: Floats,
    scales: Floats,
    firsts: Integers,
    ends: Integers,
    cap: float,
    sinks: Floats,
    g: Floats,
) -> tuple[Floats, Floats, Floats, Floats]:
    """For the queries, keys, values and sinks. The shares are computed again: there are too many of them to keep."""
    tokens, heads, size = queries.shape
    group = heads // keys.shape[1]
    for_queries = np.zeros(queries.shape)
    for_keys = np.zeros(keys.shape)
    for_values = np.zeros(values.shape)
    for_sinks = np.zeros((tokens, heads))
    for token in range(tokens):
        first = firsts[token]
        end = ends[token]
        for head in range(heads):
            shared = head // group
            scores = scores_of(queries[token, head], keys[first:end, shared], scales[token])
            shares = softmax(np.append(soft_cap(scores, cap) if cap else scores, sinks[head]))
            for_shares = scores_of(g[token, head], values[first:end, shared], 1.0)
            for_scores = softmax_back(shares, np.append(for_shares, 0.0))  # a sink has no value
            for_sinks[token, head] = for_scores[-1]
            for_matches = for_scores[:-1] * scales[token]
            if cap:
                for_matches *= soft_cap_slope(scores, cap)
            for position in range(first, end):
                for i in range(size):
                    for_queries[token, head, i] += for_matches[position - first] * keys[position, shared, i]
                    for_keys[position, shared, i] += for_matches[position - first] * queries[token, head, i]
                for i in range(values.shape[2]):
                    for_values[position, shared, i] += shares[position - first] * g[token, head, i]
    return for_queries, for_keys, for_values, for_sinks


def oldest_seen(positions: Integers, window: int | None, chunked: bool) -> Integers:
    """A window bounds both the work and the cache. It slides with the token, unless it is `chunked`."""
    if window is None:
        return np.zeros_like(positions)
    if chunked:
        return positions // window * window
    return np.maximum(positions - window + 1, 0)


def sight_of(
    operation: Attend, positions: Integers, weights: Mapping[Parameter, Any]
) -> tuple[Floats, Integers, Integers, float, Floats]:
    """The arguments of `attend` from `scales` on."""
    scales = operation.scale * operation.sharpening.factors(positions)
    firsts = oldest_seen(positions, operation.window, operation.chunked)
    ends = positions + 1  # a token sees itself, and nothing that follows
    sinks = weights[operation.sinks] if operation.sinks else np.full(operation.heads.query, -np.inf)
    return scales, firsts, ends, operation.cap or 0.0, sinks


def within_reach(tokens: int, reach: int | None) -> tuple[Integers, Integers]:
    """What each token of an encoder's text sees: all of it, or so many positions on each side."""
    positions = np.arange(tokens, dtype=np.int64)
    reach = tokens if reach is None else reach
    return np.maximum(positions - reach, 0), np.minimum(positions + reach + 1, tokens)
