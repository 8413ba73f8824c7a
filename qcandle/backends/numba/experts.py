"""A mixture of experts: a layer has many small networks, and each token pays for only the few that suit it."""

import numpy as np

from qcandle.backends.numba.compiling import Floats, Integers, Weights, njit
from qcandle.backends.numba.layers import sigmoid, softmax, softmax_back
from qcandle.graph.operations import Groups


@njit
def best(merits: Floats, count: int) -> Integers:
    """Where the largest are. Of equals, the first wins."""
    left = merits.copy()
    places = np.empty(count, np.int64)
    for rank in range(count):
        places[rank] = left.argmax()
        left[places[rank]] = -np.inf
    return places


@njit
def within_best_groups(merits: Floats, groups: Groups) -> Floats:
    """Rule out the experts of all other groups. In training, each group was on a machine of its own."""
    size = len(merits) // groups.number
    strengths = np.zeros(groups.number)
    for group in range(groups.number):
        for member in best(merits[group * size : (group + 1) * size], groups.judged_by):
            strengths[group] += merits[group * size + member]
    allowed = np.full(len(merits), -np.inf)
    for group in best(strengths, groups.used):
        for expert in range(group * size, (group + 1) * size):
            allowed[expert] = merits[expert]
    return allowed


@njit
def route(
    logits: Floats,
    used: int,
    scale: float,
    by_sigmoid: bool,
    normalize: bool,
    bias: Floats,
    groups: Groups,
) -> tuple[Integers, Floats]:
    """Each token's best experts, and how much each one's answer counts. Both are (tokens, used).

    Training sets `bias` so that all experts get work. It sways the choice, but not the shares.
    """
    experts = np.empty((len(logits), used), np.int64)
    shares = np.empty((len(logits), used))
    for token in range(len(logits)):
        scores = sigmoid(logits[token]) if by_sigmoid else softmax(logits[token])
        merits = scores + bias
        if np.isnan(merits).any():  # a damaged weight must show in the result
            scores[:] = np.nan
        for rank, expert in enumerate(best(within_best_groups(merits, groups), used)):
            experts[token, rank] = expert
        chosen = scores[experts[token]]
        total = chosen.sum() + 1e-20 if normalize else 1.0
        for rank in range(used):
            shares[token, rank] = chosen[rank] / total * scale
    return experts, shares


@njit
def route_back(logits: Floats, experts: Integers, scale: float, by_sigmoid: bool, normalize: bool, g: Floats) -> Floats:
    """The choice has no gradient, so a router learns only through the shares of the experts that it chose."""
    out = np.empty_like(logits)
    for token in range(len(logits)):
        scores = sigmoid(logits[token]) if by_sigmoid else softmax(logits[token])
        chosen = scores[experts[token]]
        total = chosen.sum() + 1e-20 if normalize else 1.0
        mean = (g[token] * chosen).sum() / total if normalize else 0.0
        for_scores = np.zeros(len(scores))
        for rank, expert in enumerate(experts[token]):
            for_scores[expert] = (g[token, rank] - mean) / total * scale
        for_logits = for_scores * scores * (1 - scores) if by_sigmoid else softmax_back(scores, for_scores)
        for expert in range(len(scores)):
            out[token, expert] = for_logits[expert]
    return out


@njit
def expert_linear(x: Floats, experts: Integers, w: Weights) -> Floats:
    """`x` has a row for each token and choice, which goes through the matrix of that choice's expert.

    `w` is (experts, rows, columns), and `dot` counts its rows straight through.
    """
    rows = w.shape[1]
    out = np.empty((len(x), rows))
    for choice in range(len(x)):
        for row in range(rows):
            out[choice, row] = w.dot(experts[choice] * rows + row, x[choice])
    return out


@njit
def expert_linear_back(g: Floats, experts: Integers, w: Weights) -> Floats:
    rows = w.shape[1]
    out = np.zeros((len(g), w.shape[2]))
    weights = np.empty(w.shape[2])
    for choice in range(len(g)):
        for row in range(rows):
            w.dequantize_row(experts[choice] * rows + row, weights)
            for i in range(len(weights)):
                out[choice, i] += g[choice, row] * weights[i]
    return out


@njit
def combine(answers: Floats, shares: Floats) -> Floats:
    """From a row for each token and choice, back to a row for each token."""
    tokens, used = shares.shape
    out = np.zeros((tokens, answers.shape[1]))
    for token in range(tokens):
        for rank in range(used):
            for i in range(answers.shape[1]):
                out[token, i] += shares[token, rank] * answers[token * used + rank, i]
    return out
