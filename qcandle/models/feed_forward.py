"""The part of a layer that works on each token alone."""

from qcandle.graph.operations import Apply, Combine, Route, ScaleRows, Spread
from qcandle.graph.values import Value
from qcandle.models.config import Config
from qcandle.models.weights import Weights


def dense(x: Value, weights: Weights, config: Config, suffix: str = "") -> Value:
    """`suffix` ends its tensors' names."""
    rows = weights.shape(f"ffn_down{suffix}.weight")[-1]
    if not config.gated:
        hidden: Value = Apply(weights.linear(f"ffn_up{suffix}", x, rows), config.activation)
    elif f"ffn_gate{suffix}.weight" in weights:
        gate = weights.linear(f"ffn_gate{suffix}", x, rows)
        hidden = Apply(gate, config.activation) * weights.linear(f"ffn_up{suffix}", x, rows)
    else:
        gate, up = weights.stacked(f"ffn_up{suffix}", x, rows, rows)
        hidden = Apply(gate, config.activation) * up
    return weights.linear(f"ffn_down{suffix}", hidden, x.width)


def mixture_of_experts(x: Value, weights: Weights, config: Config) -> Value:
    routes = routed(weights.linear("ffn_gate_inp", x, config.experts), weights, config)
    if "ffn_latent_down.weight" in weights:  # the experts work on a narrower copy of x
        narrow = weights.linear("ffn_latent_down", x, weights.shape("ffn_latent_down.weight")[0])
        mixed = weights.linear("ffn_latent_up", mixture(narrow, routes, weights, config), x.width)
    else:
        mixed = mixture(x, routes, weights, config)
    return mixed + _shared_expert(x, weights, config) if "ffn_down_shexp.weight" in weights else mixed


def routed(logits: Value, weights: Weights, config: Config) -> Route:
    return Route(
        logits,
        config.experts_used,
        config.expert_scale,
        config.expert_gating,
        config.normalize_experts,
        bias=weights.optional("exp_probs_b.bias", config.experts),
        groups=config.expert_groups,
    )


def mixture(x: Value, routes: Route, weights: Weights, config: Config) -> Value:
    return Combine(answers(Spread(x, routes), routes, weights, config), routes)


def answers(spread: Value, routes: Route, weights: Weights, config: Config) -> Value:
    """What each spread row's expert makes of it."""
    rows = weights.shape("ffn_down_exps.weight")[-1]
    up = weights.expert_linear("ffn_up_exps", spread, routes, rows)
    if config.gated:
        gate = weights.expert_linear("ffn_gate_exps", spread, routes, rows)
        hidden = Apply(gate, config.activation) * (Apply(up, config.up_activation) if config.up_activation else up)
    else:
        hidden = Apply(up, config.activation)
    return weights.expert_linear("ffn_down_exps", hidden, routes, spread.width)


def _shared_expert(x: Value, weights: Weights, config: Config) -> Value:
    """Every token goes through it. It may have a gate, of one number for each token."""
    y = dense(x, weights, config, "_shexp")
    if "ffn_gate_inp_shexp.weight" in weights:
        y = ScaleRows(y, Apply(weights.linear("ffn_gate_inp_shexp", x, 1), "sigmoid"))
    return y
