"""The derivative of each activation in `kernels/maths.py`."""

from collections.abc import Callable

import numpy as np

from qcandle.kernels.maths import exact_gelu, exp, fma, maximum, sigmoid, soft_cap
from qcandle.kernels.vector import Vec, where

_GELU_SCALE = (8 / np.pi) ** 0.5


def _of_sigmoid(x: Vec) -> Vec:
    gate = sigmoid(x)
    return gate * (1.0 - gate)


def _of_gated(x: Vec, inner: Vec, inner_slope: Vec | float) -> Vec:
    """Of x * sigmoid(inner)."""
    gate = sigmoid(inner)
    return gate * fma((1.0 - gate) * x, inner_slope, 1.0)


def _of_gelu(x: Vec) -> Vec:
    inner = x * fma(x * x, 0.044715, 1.0) * _GELU_SCALE
    return _of_gated(x, inner, fma(x * x, 3 * 0.044715, 1.0) * _GELU_SCALE)


def _of_exact_gelu(x: Vec) -> Vec:
    share_below = where(abs(x) < 1e-6, 0.5, exact_gelu(x) / x)
    return fma(x * (2 * np.pi) ** -0.5, exp(x * x * -0.5), share_below)


SLOPES: dict[str, Callable[[Vec], Vec]] = {
    "sigmoid": _of_sigmoid,
    "silu": lambda x: _of_gated(x, x, 1.0),
    "gelu": _of_gelu,
    "exact_gelu": _of_exact_gelu,
    "squared_relu": lambda x: maximum(0.0, x) * 2.0,
    "clipped_gelu": lambda x: where(x < 7.0, _of_gated(x, x * 1.702, 1.702), 0.0),
    "clipped_plus_one": lambda x: (abs(x) < 7.0).astype(np.float32),
}


def soft_cap_slope(x: Vec, cap: Vec) -> Vec:
    tanh = soft_cap(x, cap) / cap
    return 1.0 - tanh * tanh
