"""Attention: each token asks a question of all that came before it. Here arrays are (tokens, heads, head size)."""

import numpy as np

from qcandle.backends.numba.compiling import Floats, njit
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
def attend(queries: Floats, keys: Floats, values: Floats, scales: Floats, window: int, cap: float) -> Floats:
    """Each query is compared with the keys, and gets a mean of their values, weighted by how well they matched.

    `keys` and `values` are those of the whole text, and `queries` those of its last tokens. Several query heads may
    share one head of keys and values, which makes the cache smaller. A `window` or a `cap` of 0 is none.
    """
    tokens, heads, size = queries.shape
    group = heads // keys.shape[1]
    out = np.zeros_like(queries)
    for token in range(tokens):
        end = len(keys) - tokens + token + 1  # a token sees itself, and nothing that follows
        first = max(0, end - window) if window else 0
        for head in range(heads):
            scores = np.empty(end - first)
            for position in range(first, end):
                match = 0.0
                for i in range(size):
                    match += queries[token, head, i] * keys[position, head // group, i]
                scores[position - first] = match * scales[token]
            shares = softmax(soft_cap(scores, cap) if cap else scores)
            for position in range(first, end):
                for i in range(size):
                    out[token, head, i] += shares[position - first] * values[position, head // group, i]
    return out
