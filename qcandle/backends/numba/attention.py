"""Attention: each token asks a question of all that came before it. Here arrays are (tokens, heads, head size)."""

import numpy as np

from qcandle.backends.numba.compiling import Floats, Integers, njit
from qcandle.backends.numba.layers import soft_cap, softmax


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
    tokens, heads, size = queries.shape
    group = heads // keys.shape[1]
    out = np.zeros((tokens, heads, values.shape[2]))
    for token in range(tokens):
        first = firsts[token]
        end = ends[token]
        for head in range(heads):
            scores = np.empty(end - first)
            for position in range(first, end):
                match = 0.0
                for i in range(size):
                    match += queries[token, head, i] * keys[position, head // group, i]
                scores[position - first] = match * scales[token]
            if cap:
                scores = soft_cap(scores, cap)
            shares = softmax(np.append(scores, sinks[head]))
            for position in range(first, end):
                for i in range(values.shape[2]):
                    out[token, head, i] += shares[position - first] * values[position, head // group, i]
    return out


def oldest_seen(positions: Integers, window: int | None, chunked: bool) -> Integers:
    """A window bounds both the work and the cache. It slides with the token, unless it is `chunked`."""
    if window is None:
        return np.zeros_like(positions)
    if chunked:
        return positions // window * window
    return np.maximum(positions - window + 1, 0)


def within_reach(tokens: int, reach: int | None) -> tuple[Integers, Integers]:
    """What each token of an encoder's text sees: all of it, or so many positions on each side."""
    positions = np.arange(tokens, dtype=np.int64)
    reach = tokens if reach is None else reach
    return np.maximum(positions - reach, 0), np.minimum(positions + reach + 1, tokens)
