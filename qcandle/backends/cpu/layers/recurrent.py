"""Mixers with a state of fixed size: a short causal convolution, and the gated delta rule.

Both run token by token, so their results do not depend on how a text is cut into steps.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.batch import Batch
from qcandle.backends.cpu.layers.norm import Norm, normalized_head
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import float_rows, token_units, unit_tokens
from qcandle.kernels import target
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import exp, fma, minimum, sigmoid, silu, softplus, sqrt, total
from qcandle.kernels.memory import span, view_at
from qcandle.kernels.vector import Vec, constant
from qcandle.quant.format import GROUP

Rows = NDArray[np.float32]


class Convolution(NamedTuple):
    taps: Any  # (length, whole groups of channels), oldest first
    state: Any  # where its last inputs are among the cache's floats


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    size: int

    @property
    def channels(self) -> int:
        """Queries, keys and values, in that order."""
        return (2 * self.key_heads + self.value_heads) * self.size


class DeltaRule(NamedTuple):
    rate_bias: Any  # (value heads,)
    log_decay: Any
    norm: Norm
    state: Any  # where its (value heads, size, size) are among the cache's floats


@kernel
def _convolve(
    unit: Vec, /, x: Any, before: Any, after: Any, place: Any, by: Convolution, groups: Vec, *, length: int
) -> None:
    """In place: after * conv(before * x), or without those two, silu(conv(x))."""
    memory = view_at(place.state[0] + 4 * by.state, np.float32, (1, length - 1, GROUP))
    for group in loop(unit * groups, minimum((unit + 1) * groups, x.shape[1] // GROUP)):
        columns = span(group * GROUP, GROUP)
        earlier = [Variable(memory[group, age, :]) for age in range(length - 1)]
        for token in loop(x.shape[0]):
            inputs = [
                *(kept.value for kept in earlier),
                x[token, columns] if before is None else x[token, columns] * before[token, columns],
            ]
            sum_ = constant(0, np.float32)
            for tap, value in enumerate(inputs):
                sum_ = fma(value, by.taps[tap, columns], sum_)
            x[token, columns] = silu(sum_) if after is None else sum_ * after[token, columns]
            for kept, value in zip(earlier, inputs[1:], strict=True):
                kept.value = value
        for age, kept in enumerate(earlier):
            memory[group, age, :] = kept.value


def convolve(
    plan: Plan, batch: Batch, by: Convolution, x: Rows, before: Rows | None = None, after: Rows | None = None
) -> None:
    tasks = []
    for index, (rows, tokens) in enumerate(zip(batch.rows, batch.shape.counts, strict=True)):
        groups = max(2, 32 // tokens)
        parts = (None if part is None else part[rows] for part in (x, before, after))
        task = _convolve(*parts, batch.places[index : index + 1], by, groups, length=len(by.taps))
        tasks.append((task, -(-x.shape[1] // (groups * GROUP))))
    plan.add("convolution", *tasks)


def _piece(size: int) -> int:
    """Value dimensions that a unit keeps in registers."""
    most = target.current().lanes * target.current().registers // 8
    return next(lanes for lanes in range(min(most, size), 0, -1) if size % lanes == 0)


@kernel
def _delta(
    unit: Vec, /, qkv: Any, betas: Any, rates: Any, place: Any, rule: DeltaRule, out: Any, *, shape: DeltaShape
) -> None:
    """S = decay * S + k (beta * (v - decay * k S)); out = q S. Columns of S are independent, so a unit has a few."""
    size = shape.size
    lanes = _piece(shape.size)
    head = unit // (size // lanes)
    column = unit * lanes
    state = view_at(place.state[0] + 4 * rule.state, np.float32, (1, size, lanes))[unit]
    for token in loop(qkv.shape[0]):
        q = qkv[token].skip(head % shape.key_heads * size)
        k = q.skip(shape.key_heads * size)
        v = qkv[token, span(2 * shape.key_heads * size + column, lanes)]
        q_scale, k_scale = (1.0 / sqrt(total(x[span(0, size)] * x[span(0, size)]) + rule.norm.epsilon) for x in (q, k))
        decay = exp(softplus(rates[token, head] + rule.rate_bias[head]) * rule.log_decay[head])
        recalled, read = (Variable(constant(0, np.float32, lanes)) for _ in range(2))
        for i in loop(size):
            recalled.value = fma(state[i, :], k[i], recalled.value)
        change = (v - recalled.value * (decay * k_scale)) * (sigmoid(betas[token, head]) * k_scale)
        for i in loop(size):
            state[i, :] = row = fma(change, k[i], state[i, :] * decay)
            read.value = fma(row, q[i], read.value)
        out[token, span(column, lanes)] = read.value * (q_scale * size**-0.5)


@kernel
def _gated_norm(unit: Vec, /, x: Any, gate: Any, norm: Norm, *, shape: DeltaShape) -> None:
    for token in loop(*unit_tokens(unit, x.shape[0])):
        for head in loop(shape.value_heads):
            columns = span(head * shape.size, shape.size)
            x[token, columns] = normalized_head(x[token, columns], norm) * silu(gate[token, columns])


def delta_rule(
    plan: Plan, batch: Batch, shape: DeltaShape, rule: DeltaRule, qkv: Rows, gate: Rows, betas: Rows, rates: Rows
) -> Rows:
    out = float_rows(plan, "recalled", batch.tokens, shape.value_heads * shape.size)
    tasks = []
    for index, rows in enumerate(batch.rows):
        task = _delta(
            qkv[rows], betas[rows], rates[rows], batch.places[index : index + 1], rule, out[rows], shape=shape
        )
        tasks.append((task, shape.value_heads * shape.size // _piece(shape.size)))
    plan.add("delta rule", *tasks, cost=16 * out.size * shape.size)
    plan.add("norm", (_gated_norm(out, gate, rule.norm, shape=shape), token_units(batch.tokens)))
    return out
