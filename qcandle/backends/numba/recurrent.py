"""Two stand-ins for attention. They keep a `state` of fixed size, where attention keeps every token's key and value."""

import numpy as np

from qcandle.backends.numba.compiling import Floats, njit


@njit
def convolve(x: Floats, taps: Floats, state: Floats) -> Floats:
    """Each column becomes a weighted sum of its own last few values.

    `taps` is (width, length). `state` is (length - 1, width): the inputs that came before, oldest first.
    """
    tokens, width = x.shape
    history = np.concatenate((state, x))
    out = np.zeros_like(x)
    for i in range(width):
        for token in range(tokens):
            for tap in range(taps.shape[1]):
                out[token, i] += taps[i, tap] * history[token + tap, i]
        for age in range(len(state)):
            state[age, i] = history[tokens + age, i]
    return out


@njit
def decays(rates: Floats, bias: Floats, log_decay: Floats) -> Floats:
    """How much of its memory each head keeps at each token. `log_decay` is negative, so that is from 0 to 1."""
    out = np.empty_like(rates)
    for token in range(len(rates)):
        for head in range(len(bias)):
            elapsed = np.logaddexp(0.0, rates[token, head] + bias[head])  # softplus, which is never negative
            out[token, head] = np.exp(log_decay[head] * elapsed)
    return out


@njit
def unit_length(x: Floats, epsilon: float) -> Floats:
    return x / np.sqrt((x * x).sum() + epsilon)


@njit
def delta_rule(
    queries: Floats, keys: Floats, values: Floats, strengths: Floats, decays: Floats, epsilon: float, state: Floats
) -> Floats:
    """Each head has a matrix for a memory: `key @ memory` is the value that it recalls for a key.

    At each token the memory fades, and then moves part of the way to recalling this token's value for this token's key.
    Queries, keys and values are (tokens, heads, size), and strengths and decays (tokens, heads). `state` has the
    memories: (heads, size, size).
    """
    tokens, heads, size = values.shape
    out = np.zeros((tokens, heads, size))
    for token in range(tokens):
        for head in range(heads):
            memory = state[head]
            key = unit_length(keys[token, head % keys.shape[1]], epsilon)  # there may be fewer heads of these two
            query = unit_length(queries[token, head % keys.shape[1]], epsilon)
            error = values[token, head].copy()
            for i in range(size):
                for j in range(size):
                    memory[i, j] *= decays[token, head]
                    error[j] -= key[i] * memory[i, j]
            for i in range(size):
                for j in range(size):
                    memory[i, j] += strengths[token, head] * key[i] * error[j]
                    out[token, head, j] += query[i] * memory[i, j] / np.sqrt(size)
    return out
