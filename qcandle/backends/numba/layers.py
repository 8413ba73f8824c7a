"""The operations that treat each token alone. `w` is a `QTensor`: weights that stay in their quantized blocks."""

import math

import numpy as np

from qcandle.backends.numba.compiling import Floats, Integers, Weights, njit


@njit
def embed(w: Weights, indices: Integers) -> Floats:
    """A token enters the model as one row of a table."""
    out = np.empty((len(indices), w.shape[1]))
    for token in range(len(indices)):
        w.dequantize_row(indices[token], out[token])
    return out


@njit
def linear(x: Floats, w: Weights) -> Floats:
    """x @ w.T, which is nearly all of a model's work.

    `dot` is fused: it dequantizes a few weights at a time in registers, and multiplies them there. So the matrix is
    read at its quantized size, and never exists as floats.
    """
    out = np.empty((len(x), w.shape[0]))
    for row in range(w.shape[0]):
        for token in range(len(x)):
            out[token, row] = w.dot(row, x[token])
    return out


@njit
def norm(x: Floats, weight: Floats, epsilon: float, centered: bool) -> Floats:
    """Bring each row to a root mean square of 1, so that no layer depends on the size of its input."""
    tokens, width = x.shape
    out = np.empty_like(x)
    for token in range(tokens):
        mean = x[token].mean() if centered else 0.0
        variance = 0.0
        for i in range(width):
            variance += (x[token, i] - mean) ** 2 / width
        scale = 1 / np.sqrt(variance + epsilon)
        for i in range(width):
            out[token, i] = (x[token, i] - mean) * scale * weight[i]
    return out


@njit
def sigmoid(x: Floats) -> Floats:
    """From 0 to 1: a gate."""
    return 1 / (1 + np.exp(-x))


@njit
def silu(x: Floats) -> Floats:
    """Near 0 for negative x, and near x for positive. Without such a bend, all the layers would be one matrix."""
    return x / (1 + np.exp(-x))


@njit
def gelu(x: Floats) -> Floats:
    """The same shape as `silu`. This is the approximation by tanh, which the models were trained with."""
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


@njit
def exact_gelu(x: Floats) -> Floats:
    """x times the chance that a normal variable is below x. BERT uses this one."""
    out = np.empty_like(x)
    for index in np.ndindex(x.shape):
        out[index] = x[index] / 2 * (1 + math.erf(x[index] / np.sqrt(2)))
    return out


@njit
def squared_relu(x: Floats) -> Floats:
    return np.maximum(x, 0) ** 2


@njit
def clipped_gelu(x: Floats) -> Floats:
    """gpt-oss's gate: a cheaper approximation of GELU, kept from growing large."""
    x = np.minimum(x, 7.0)
    return x * sigmoid(1.702 * x)


@njit
def clipped_plus_one(x: Floats) -> Floats:
    """What that gate is multiplied by. Zero leaves it as it is."""
    return np.minimum(np.maximum(x, -7.0), 7.0) + 1


@njit
def soft_cap(x: Floats, cap: float) -> Floats:
    """Nearly x while that is small, and never beyond `cap`."""
    return cap * np.tanh(x / cap)


@njit
def softmax(scores: Floats) -> Floats:
    """A vector of scores as shares of 1. Taking off the largest changes nothing, and keeps `exp` from overflowing."""
    odds = np.exp(scores - scores.max())
    return odds / odds.sum()
