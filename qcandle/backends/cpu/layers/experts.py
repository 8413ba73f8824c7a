"""A mixture of experts. Tokens are sorted by expert, so that each expert's weights are read once in a step."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.fused import AddedCombine
from qcandle.backends.cpu.layers.rows import gather
from qcandle.backends.cpu.products.activations import token_units, unit_tokens
from qcandle.backends.cpu.products.matmul import LONGEST_RUN, RUN, Runs, RunTable
from qcandle.backends.cpu.step import Step
from qcandle.graph.operations import Combine, Route, Spread
from qcandle.kernels.arguments import Array, Indices, Real, Rows
from qcandle.kernels.control import Variable, loop, when
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import exp, fma, minimum
from qcandle.kernels.memory import View, local, span, zeros
from qcandle.kernels.vector import Vec, constant, where
from qcandle.quant.format import GROUP

_CHOICE = np.dtype([("expert", "i8"), ("row", "i8"), ("weight", "f4")], align=True)  # its row once sorted
_Choices = Annotated[Any, Array(_CHOICE, 2)]  # (tokens, used)


class Routes(NamedTuple):
    """The buffer of a `Route`."""

    choices: _Choices
    tokens: NDArray[np.int64]  # of each sorted row
    runs: Runs


def new_routes(tokens: int, experts: int, used: int) -> Routes:
    rows = tokens * used
    most_runs = min(experts, rows) + rows // LONGEST_RUN
    return Routes(zeros(_CHOICE, tokens, used), zeros(np.int64, rows), Runs(zeros(RUN, most_runs), longest=tokens))


def _best_left(logits: View, is_taken: View) -> tuple[Vec, Vec]:
    """(expert, logit). Of equals, the first wins."""
    best = Variable(-1)
    best_logit = Variable(constant(0, np.float32))
    for expert in loop(is_taken.shape[0]):
        with when(is_taken[expert].equals(0) & ((best.value < 0) | (logits[expert] > best_logit.value))):
            best.value = expert
            best_logit.value = logits[expert]
    return best.value, best_logit.value


@kernel
def _route(unit: Vec, /, logits: Rows, scale: Real, choices: _Choices, *, experts: int) -> None:
    """Each token's best experts, in order of id, weighted by the softmax of their logits."""
    is_taken = local(np.int64, experts)
    for token in loop(*unit_tokens(unit, choices.shape[0])):
        damage = Variable(constant(0, np.float32))  # NaN if any logit is: no comparison would pass that on
        for expert in loop(experts):
            is_taken[expert] = 0
            damage.value += logits[token, expert] * 0.0
        peak = Variable(constant(0, np.float32))
        total = Variable(damage.value)
        for rank in loop(choices.shape[1]):
            best, logit = _best_left(logits[token], is_taken)
            is_taken[best] = 1
            peak.value = where(rank.equals(0), logit, peak.value)
            total.value += exp(logit - peak.value)
        filled = Variable(0)
        for expert in loop(experts):
            with when(is_taken[expert] > 0):
                choice = choices[token, filled.value]
                choice.expert[()] = expert
                choice.weight[()] = exp(logits[token, expert] - peak.value) / total.value * scale
                filled.value += 1


@kernel
def _sort(_: Vec, /, choices: _Choices, tokens: Indices, runs: RunTable, *, experts: int) -> None:
    """Give each choice a row, by counting, and describe the rows as runs."""
    next_row = local(np.int64, experts)
    for expert in loop(experts):
        next_row[expert] = 0
    for token in loop(choices.shape[0]):
        for index in loop(choices.shape[1]):
            next_row[choices.expert[token, index]] += 1

    row = Variable(0)
    filled = Variable(0)
    for expert in loop(experts):
        end = row.value + next_row[expert]
        for first in loop(row.value, end, LONGEST_RUN):
            run = runs[filled.value]
            run.expert[()] = expert
            run.first[()] = first
            run.count[()] = minimum(LONGEST_RUN, end - first)
            filled.value += 1
        next_row[expert] = row.value
        row.value = end
    for spare in loop(filled.value, runs.shape[0]):
        runs.count[spare] = 0

    for token in loop(choices.shape[0]):
        for index in loop(choices.shape[1]):
            choice = choices[token, index]
            choice.row[()] = next_row[choice.expert[()]]
            tokens[choice.row[()]] = token
            next_row[choice.expert[()]] += 1


def route(step: Step, value: Route) -> None:
    choices, tokens, runs = step[value]
    task = _route(step[value.logits], value.scale, choices, experts=value.width)
    step.plan.add("route", (task, token_units(len(choices))))
    step.plan.add("route", (_sort(choices, tokens, runs.table, experts=value.width), 1))


def spread(step: Step, value: Spread) -> None:
    gather(step.plan, "route", step[value.x], step[value.routes].tokens, step[value])


@kernel
def _combine(unit: Vec, /, x: Rows, choices: _Choices, addend: Rows | None, out: Rows) -> None:
    for token in loop(*unit_tokens(unit, choices.shape[0])):
        for column in loop(0, out.shape[1], GROUP):
            columns = span(column, GROUP)
            total = Variable(constant(0, np.float32, GROUP))
            for index in loop(choices.shape[1]):
                total.value = fma(x[choices.row[token, index], columns], choices.weight[token, index], total.value)
            out[token, columns] = total.value if addend is None else addend[token, columns] + total.value


def combine(step: Step, value: Combine) -> None:
    addend = step[value.addend] if isinstance(value, AddedCombine) else None
    task = _combine(step[value.x], step[value.routes].choices, addend, step[value])
    step.plan.add("add experts", (task, token_units(step.rows_of(value))))
