"""The operations that treat each token alone. `w` is a `QTensor`: weights that stay in their quantized blocks.

After each comes its part of the backward pass. There `g` says how the loss changes with each number of the result, and
the chain rule gives the same for the input. For a function of one number, that is `g` times its slope.
"""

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
def embed_back(g: Floats, indices: Integers, rows: int) -> Floats:
    """For the table. A row that was used twice counts twice."""
    out = np.zeros((rows, g.shape[1]))
    for token in range(len(indices)):
        for i in range(g.shape[1]):
            out[indices[token], i] += g[token, i]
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
def linear_back(g: Floats, w: Weights) -> Floats:
    """g @ w. It reads the same quantized weights, a row at a time, so a frozen model needs no float copy."""
    out = np.zeros((len(g), w.shape[1]))
    weights = np.empty(w.shape[1])
    for row in range(w.shape[0]):
        w.dequantize_row(row, weights)
        for token in range(len(g)):
            for i in range(len(weights)):
                out[token, i] += g[token, row] * weights[i]
    return out


@njit
def matrix_gradient(x: Floats, g: Floats) -> Floats:
    """g.T @ x. A weight matters as much as its input was large, and its output mattered."""
    out = np.zeros((g.shape[1], x.shape[1]))
    for token in range(len(x)):
        for row in range(g.shape[1]):
            for i in range(x.shape[1]):
                out[row, i] += g[token, row] * x[token, i]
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
def norm_back(x: Floats, g: Floats, epsilon: float, centered: bool) -> Floats:
    """`g` includes the weight. The norm undoes any stretching of a row, and any shift, so g loses those parts."""
    tokens, width = x.shape
    out = np.empty_like(x)
    for token in range(tokens):
        deviations = x[token] - (x[token].mean() if centered else 0.0)
        variance = (deviations * deviations).mean() + epsilon
        stretch = (g[token] * deviations).mean() / variance
        shift = g[token].mean() if centered else 0.0
        for i in range(width):
            out[token, i] = (g[token, i] - shift - stretch * deviations[i]) / np.sqrt(variance)
    return out


@njit
def sigmoid(x: Floats) -> Floats:
    """From 0 to 1: a gate."""
    return 1 / (1 + np.exp(-x))


@njit
def sigmoid_slope(x: Floats) -> Floats:
    return sigmoid(x) * sigmoid(-x)


@njit
def silu(x: Floats) -> Floats:
    """Near 0 for negative x, and near x for positive. Without such a bend, all the layers would be one matrix."""
    return x / (1 + np.exp(-x))


@njit
def silu_slope(x: Floats) -> Floats:
    return sigmoid(x) + x * sigmoid_slope(x)


@njit
def gelu(x: Floats) -> Floats:
    """The same shape as `silu`. This is the approximation by tanh, which the models were trained with."""
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


@njit
def gelu_slope(x: Floats) -> Floats:
    tanh = np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x))
    inner_slope = np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * x * x)
    return (1 + tanh) / 2 + x / 2 * (1 - tanh * tanh) * inner_slope


@njit
def exact_gelu(x: Floats) -> Floats:
    """x times the chance that a normal variable is below x. BERT uses this one."""
    out = np.empty_like(x)
    for index in np.ndindex(x.shape):
        out[index] = x[index] / 2 * (1 + math.erf(x[index] / np.sqrt(2)))
    return out


@njit
def exact_gelu_slope(x: Floats) -> Floats:
    out = np.empty_like(x)
    for index in np.ndindex(x.shape):
        density = np.exp(-(x[index] ** 2) / 2) / np.sqrt(2 * np.pi)
        out[index] = (1 + math.erf(x[index] / np.sqrt(2))) / 2 + x[index] * density
    return out


@njit
def squared_relu(x: Floats) -> Floats:
    return np.maximum(x, 0) ** 2


@njit
def squared_relu_slope(x: Floats) -> Floats:
    return 2 * np.maximum(x, 0)


@njit
def clipped_gelu(x: Floats) -> Floats:
    """gpt-oss's gate: a cheaper approximation of GELU, kept from growing large."""
    x = np.minimum(x, 7.0)
    return x * sigmoid(1.702 * x)


@njit
def clipped_gelu_slope(x: Floats) -> Floats:
    return silu_slope(1.702 * x) * (x < 7)


@njit
def clipped_plus_one(x: Floats) -> Floats:
    """What that gate is multiplied by. Zero leaves it as it is."""
    return np.minimum(np.maximum(x, -7.0), 7.0) + 1


@njit
def clipped_plus_one_slope(x: Floats) -> Floats:
    return (np.abs(x) < 7).astype(np.float64)


@njit
def soft_cap(x: Floats, cap: float) -> Floats:
    """Nearly x while that is small, and never beyond `cap`."""
    return cap * np.tanh(x / cap)


@njit
def soft_cap_slope(x: Floats, cap: float) -> Floats:
    return 1 - np.tanh(x / cap) ** 2


@njit
def softmax(scores: Floats) -> Floats:
    """A vector of scores as shares of 1. Taking off the largest changes nothing, and keeps `exp` from overflowing."""
    odds = np.exp(scores - scores.max())
    return odds / odds.sum()


@njit
def softmax_back(shares: Floats, g: Floats) -> Floats:
    """For the scores. What one share gains, the others lose, so only a g above the weighted mean counts."""
    return shares * (g - (shares * g).sum())


@njit
def cross_entropy(logits: Floats, targets: Integers) -> Floats:
    """The loss: how surprised the model is by each token that truly came next. A negative target is none."""
    out = np.zeros((len(logits), 1))
    for token in range(len(logits)):
        if targets[token] >= 0:
            shifted = logits[token] - logits[token].max()
            out[token, 0] = np.log(np.exp(shifted).sum()) - shifted[targets[token]]
    return out


@njit
def cross_entropy_back(logits: Floats, targets: Integers) -> Floats:
    """What the model predicted, less what happened."""
    out = np.zeros_like(logits)
    for token in range(len(logits)):
        if targets[token] >= 0:
            for index, probability in enumerate(softmax(logits[token])):
                out[token, index] = probability
            out[token, targets[token]] -= 1
    return out
