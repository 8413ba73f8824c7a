"""A mixture of experts. Tokens are sorted by expert, so that each expert's weights are read once in a step."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.layers.linear import linear
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Activations, activations, float_rows, token_units, unit_tokens
from qcandle.backends.cpu.products.matmul import LONGEST_RUN, RUN, Runs, activate, project
from qcandle.backends.cpu.products.matrix import Matrix
from qcandle.kernels.control import Variable, loop, when
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import exp, fma, minimum
from qcandle.kernels.memory import local, span
from qcandle.kernels.vector import Vec, constant, where
from qcandle.quant.format import GROUP

_CHOICE = np.dtype([("expert", "i8"), ("slot", "i8"), ("weight", "f4")], align=True)  # slot: its row once sorted


class Experts(NamedTuple):
    router: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    used: int  # by each token
    scale: float


@kernel
def _route(unit: Vec, /, logits: Any, scale: Vec, choices: Any, *, experts: int) -> None:
    """Each token's best experts, in order of id, weighted by the softmax of their logits."""
    is_taken = local(np.int64, experts)
    used = choices.shape[1]
    for token in loop(*unit_tokens(unit, choices.shape[0])):
        for expert in loop(experts):
            is_taken[expert] = 0
        peak = Variable(constant(0, np.float32))
        sum_ = Variable(constant(0, np.float32))
        for rank in loop(used):
            best = Variable(-1)
            best_logit = Variable(constant(0, np.float32))
            for expert in loop(experts):
                is_better = is_taken[expert].equals(0) & ((best.value < 0) | (logits[token, expert] > best_logit.value))
                with when(is_better):
                    best.value = expert
                    best_logit.value = logits[token, expert]
            is_taken[best.value] = 1
            peak.value = where(rank.equals(0), best_logit.value, peak.value)
            sum_.value += exp(best_logit.value - peak.value)
        filled = Variable(0)
        for expert in loop(experts):
            with when(is_taken[expert] > 0):
                choice = choices[token, filled.value]
                choice.expert[()] = expert
                choice.weight[()] = exp(logits[token, expert] - peak.value) / sum_.value * scale
                filled.value += 1


@kernel
def _sort(_: Vec, /, choices: Any, runs: Any, *, experts: int) -> None:
    """Give each choice a slot, by counting, and describe the slots as runs."""
    next_slot = local(np.int64, experts)
    slot = Variable(0)
    filled = Variable(0)
    for expert in loop(experts):
        next_slot[expert] = 0
    for index in loop(choices.shape[0]):
        next_slot[choices.expert[index]] += 1
    for expert in loop(experts):
        end = slot.value + next_slot[expert]
        for first in loop(slot.value, end, LONGEST_RUN):
            run = runs[filled.value]
            run.expert[()] = expert
            run.first[()] = first
            run.count[()] = minimum(LONGEST_RUN, end - first)
            filled.value += 1
        next_slot[expert] = slot.value
        slot.value = end
    for spare in loop(filled.value, runs.shape[0]):
        runs.count[spare] = 0
    for index in loop(choices.shape[0]):
        choices.slot[index] = next_slot[choices.expert[index]]
        next_slot[choices.expert[index]] += 1


@kernel
def _spread(unit: Vec, /, x: Any, choices: Any, out: Any, groups_in_unit: Vec) -> None:
    """Copy one form of the activations, as (groups, tokens, words), to the slots."""
    for group in loop(unit * groups_in_unit, minimum((unit + 1) * groups_in_unit, x.shape[0])):
        for token in loop(choices.shape[0]):
            for choice in loop(choices.shape[1]):
                for word in loop(0, x.shape[2], 16):
                    out[group, choices.slot[token, choice], span(word, 16)] = x[group, token, span(word, 16)]


@kernel
def _combine(unit: Vec, /, results: Any, choices: Any, residual: Any) -> None:
    for token in loop(*unit_tokens(unit, choices.shape[0])):
        for column in loop(0, residual.shape[1], GROUP):
            columns = span(column, GROUP)
            sum_ = Variable(constant(0, np.float32, GROUP))
            for choice in loop(choices.shape[1]):
                sum_.value = fma(
                    results[choices.slot[token, choice], columns], choices.weight[token, choice], sum_.value
                )
            residual[token, columns] += sum_.value


def _as_words(form: NDArray[Any]) -> NDArray[np.int32]:
    return (form[..., None] if form.ndim == 2 else form).view(np.int32)


def add_experts(plan: Plan, residual: NDArray[np.float32], x: Activations, layer: Experts, function: str) -> None:
    tokens = x.tokens
    experts = layer.router.rows
    slots = x.tokens * layer.used
    choices = plan.scratch("choices", _CHOICE, tokens, layer.used)
    runs = Runs(plan.scratch("runs", RUN, min(experts, slots) + slots // LONGEST_RUN), longest=tokens)
    (logits,) = linear(plan, "router", x, layer.router)
    plan.add("route", (_route(logits, layer.scale, choices, experts=experts), token_units(tokens)))
    plan.add("route", (_sort(choices.ravel(), runs.table, experts=experts), 1))

    by_expert = activations(plan, "by expert", slots, layer.up.columns)
    groups = max(1, 1024 // slots)
    forms = {id(x.form_for(matrix.format)): matrix.format for matrix in (layer.gate, layer.up)}.values()
    spreads = [_spread(_as_words(x.form_for(f)), choices, _as_words(by_expert.form_for(f)), groups) for f in forms]
    plan.add("route", *((spread, -(-len(x.rounded) // groups)) for spread in spreads))

    hidden = activate(plan, by_expert, function, layer.gate, layer.up, runs)
    results = float_rows(plan, "expert results", slots, layer.down.rows)
    project(plan, "down", hidden, (layer.down, results), runs=runs)
    plan.add("add experts", (_combine(results, choices, residual), token_units(tokens)))
