"""Stand-ins for attention. They keep a `state` of fixed size, where attention keeps every token's key and value."""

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
def elapsed(rates: Floats, bias: Floats) -> Floats:
    """How much time passes for each head at each token. Meanwhile its memory fades by exp(log_decay * time)."""
    out = np.empty_like(rates)
    for token in range(len(rates)):
        for head in range(len(bias)):
            out[token, head] = np.logaddexp(0.0, rates[token, head] + bias[head])  # softplus, which is never negative
    return out


@njit
def scan(queries: Floats, keys: Floats, values: Floats, times: Floats, decays: Floats, state: Floats) -> Floats:
    """Mamba-2. Each head has a matrix for a memory: `query @ memory` is the value that it recalls for a query.

    At each token the memory fades, and this token's value is added under its key, by as much as time has passed.
    That is attention without the softmax, which lets the sum over earlier tokens be kept, in place of the tokens.
    Queries, keys and values are (tokens, heads, size), and times and decays (tokens, heads). `state` has the
    memories: (heads, size of a key, size of a value).
    """
    tokens, heads, size = values.shape
    out = np.zeros((tokens, heads, size))
    for token in range(tokens):
        for head in range(heads):
            memory = state[head]
            for i in range(keys.shape[2]):
                for j in range(size):
                    memory[i, j] *= decays[token, head]
                    memory[i, j] += times[token, head] * keys[token, head, i] * values[token, head, j]
                    out[token, head, j] += queries[token, head, i] * memory[i, j]
    return out


@njit
def unit_length(x: Floats, epsilon: float) -> Floats:
    return x / np.sqrt((x * x).sum() + epsilon)


@njit
def delta_rule(
    queries: Floats, keys: Floats, values: Floats, strengths: Floats, decays: Floats, epsilon: float, state: Floats
) -> Floats:
    """As `scan`, but the memory can be corrected: what is added is the error in what it recalls for the key.

    So at each token it fades, and then moves part of the way to recalling this token's value for this token's key.
    """
    tokens, heads, size = values.shape
    out = np.zeros((tokens, heads, size))
    for token in range(tokens):
        for head in range(heads):
            memory = state[head]
            key = unit_length(keys[token, head], epsilon)
            query = unit_length(queries[token, head], epsilon)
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
