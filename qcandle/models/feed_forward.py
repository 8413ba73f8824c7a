"""The part of a layer that works on each token alone."""

from qcandle.graph.operations import Apply, Combine, Route, Spread
from qcandle.graph.values import Value
from qcandle.models.config import Config
from qcandle.models.weights import Weights


def dense(x: Value, weights: Weights, config: Config) -> Value:
    rows = weights.shape("ffn_down.weight")[-1]
    if not config.gated:
        return weights.linear("ffn_down", Apply(weights.linear("ffn_up", x, rows), config.activation), x.width)
    if "ffn_gate.weight" in weights:
        gate = weights.linear("ffn_gate", x, rows)
        up = weights.linear("ffn_up", x, rows)
    else:
        gate, up = weights.stacked("ffn_up", x, rows, rows)
    return weights.linear("ffn_down", Apply(gate, config.activation) * up, x.width)


def mixture_of_experts(x: Value, weights: Weights, config: Config) -> Value:
    rows = weights.shape("ffn_down_exps.weight")[-1]
    routes = Route(weights.linear("ffn_gate_inp", x, config.experts), config.experts_used, config.expert_scale)
    spread = Spread(x, routes)
    gate = weights.expert_linear("ffn_gate_exps", spread, routes, rows)
    up = weights.expert_linear("ffn_up_exps", spread, routes, rows)
    down = weights.expert_linear("ffn_down_exps", Apply(gate, config.activation) * up, routes, x.width)
    return Combine(down, routes)
