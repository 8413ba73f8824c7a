"""Calls the backward kernels, each of which stands beside its forward one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qcandle.backends.interface import Reading
from qcandle.backends.numba import attention, experts, layers
from qcandle.backends.numba.attention import in_heads
from qcandle.graph.backward import (
    AttendBack,
    CapSlope,
    ColumnsBack,
    CrossEntropy,
    CrossEntropyBack,
    JoinBack,
    LinearBack,
    MatrixGradient,
    NormBack,
    NormWeightGradient,
    Ones,
    RotateBack,
    RouteBack,
    RowDots,
    Slope,
    TableGradient,
    VectorGradient,
)
from qcandle.graph.values import Parameter, Value


def compute(value: Value, at: Mapping[Value, Any], weights: Mapping[Parameter, Any], text: Reading) -> Any:
    """`at` has the values of its inputs."""
    assert text.start == 0
    match value:
        case CrossEntropy(logits):
            return layers.cross_entropy(at[logits], np.array(text.targets, np.int64))
        case CrossEntropyBack(logits, g):
            return layers.cross_entropy_back(at[logits], np.array(text.targets, np.int64)) * at[g]
        case Ones(like):
            return np.ones_like(at[like])

        case LinearBack(g, weight, gain, None) if len(weight.shape) == 2:
            return layers.linear_back(at[g] * weights[gain] if gain else at[g], weights[weight])
        case LinearBack(g, weight, _, None):
            heads, rows, _ = weight.shape
            own = np.tile(np.arange(heads), len(at[g]))
            return experts.expert_linear_back(at[g].reshape(-1, rows), own, weights[weight]).reshape(-1, value.width)
        case LinearBack(g, weight, gain, routes) if routes:
            chosen = at[routes][0].ravel()
            scaled = at[g] * weights[gain][chosen, None] if gain else at[g]
            return experts.expert_linear_back(scaled, chosen, weights[weight])
        case MatrixGradient(_, x, g, gain):
            return layers.matrix_gradient(at[x], at[g] * weights[gain] if gain else at[g])
        case VectorGradient(vector, g):
            return at[g].reshape(-1, *vector.shape).sum(axis=0)
        case TableGradient(table, g, by):
            return layers.embed_back(at[g], text.indices(by), table.shape[0])

        case NormBack(x, g, norm_weight, epsilon, centered, size):
            weighted = at[g] * np.resize(weights[norm_weight], x.width) if norm_weight else at[g]
            each = at[x].reshape(-1, size), weighted.reshape(-1, size)
            return layers.norm_back(*each, epsilon, centered).reshape(at[x].shape)
        case NormWeightGradient(vector, x, g, epsilon, centered, size):
            normalized = layers.norm(at[x].reshape(-1, size), np.ones(size), epsilon, centered).reshape(at[x].shape)
            return (at[g] * normalized).reshape(-1, *vector.shape).sum(axis=0)
        case Slope(x, function):
            return getattr(layers, f"{function}_slope")(at[x])
        case CapSlope(x, cap):
            return layers.soft_cap_slope(at[x], cap)

        case RowDots(x, y):
            return (at[x] * at[y]).sum(axis=1, keepdims=True)
        case ColumnsBack(g, start, columns):
            return np.pad(at[g], [(0, 0), (start, columns - start - g.width)])
        case JoinBack(g, heads, start, stop):
            return in_heads(at[g], g.width // heads)[:, :, start:stop].copy().reshape(-1, value.width)

        case RotateBack(g, rope, size):
            settings = rope.frequencies(text.capacity), rope.config.magnitude, rope.config.half_split
            return attention.rotate_back(in_heads(at[g], size), *settings).reshape(at[g].shape)
        case AttendBack(queries, memory, g, (forward,)):
            q = in_heads(at[queries], forward.heads.size)
            sight = attention.sight_of(forward, text.indices("positions"), weights)
            k, v = at[memory]
            parts = attention.attend_back(q, k, v, *sight, in_heads(at[g], forward.heads.value_size))
            return np.hstack([part.reshape(len(q), -1) for part in parts])
        case RouteBack(logits, routes, g):
            chosen = at[routes][0]
            settings_of_route = routes.scale, routes.gating == "sigmoid", routes.normalize
            return experts.route_back(at[logits], chosen, *settings_of_route, at[g].reshape(chosen.shape))
    raise NotImplementedError(type(value).__name__)
