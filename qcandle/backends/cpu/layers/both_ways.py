"""An encoder's attention. A text is whole within its step, so its keys and values are read where they are."""

import numpy as np

from qcandle.backends.cpu.step import Step
from qcandle.graph.operations import AttendBothWays, Heads
from qcandle.kernels.arguments import Integer, Real, Rows
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import exp, fma, maximum, minimum, total
from qcandle.kernels.memory import span
from qcandle.kernels.vector import Vec, constant


@kernel
def _attend(
    token: Vec, /, queries: Rows, keys: Rows, values: Rows, scale: Real, reach: Integer, out: Rows, *, heads: Heads
) -> None:
    for head in loop(heads.query):
        own = span(head * heads.size, heads.size)
        shared = span(head // heads.group * heads.size, heads.size)
        peak = Variable(constant(-1e30, np.float32))
        weight = Variable(constant(0, np.float32))
        mixed = Variable(constant(0, np.float32, heads.size))
        for other in loop(maximum(token - reach, 0), minimum(token + reach + 1, keys.shape[0])):
            score = total(queries[token, own] * keys[other, shared]) * scale
            new_peak = maximum(score, peak.value)
            fading = exp(peak.value - new_peak)
            share = exp(score - new_peak)
            mixed.value = fma(values[other, shared], share, mixed.value * fading)
            weight.value = fma(weight.value, fading, share)
            peak.value = new_peak
        out[token, own] = mixed.value / weight.value


def attend(step: Step, value: AttendBothWays) -> None:
    tasks = []
    for text in step.inputs.texts:
        queries, keys, values, out = (step[part][text.rows] for part in (*value.inputs, value))
        reach = text.tokens if value.reach is None else value.reach
        tasks.append((_attend(queries, keys, values, value.scale, reach, out, heads=value.heads), text.tokens))
    step.plan.add("attention", *tasks, cost=2 * value.width * sum(text.tokens**2 for text in step.inputs.texts))
