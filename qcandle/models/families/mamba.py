"""Mamba-2, and the families that mix its layers with a few of attention."""

from dataclasses import replace
from typing import Any

from qcandle.errors import FormatError
from qcandle.graph.operations import Heads, ScanShape
from qcandle.graph.values import Value
from qcandle.models import feed_forward
from qcandle.models.config import Config, LayerConfig, Mixer
from qcandle.models.decoder import Decoder
from qcandle.models.families.granite import granite
from qcandle.models.keys import MAX_CONVOLUTION, MAX_HEAD_SIZE, Keys
from qcandle.models.weights import Weights

_RECURRENT = LayerConfig(None, mixer=Mixer.STATE_SPACE)
_WIDEST_GROUP = 4096  # of several that are normalized apart, each as one vector


class OneBranch(Decoder):
    """A layer has a mixer or a feed-forward network, not both."""

    def _block(self, x: Value, weights: Weights, index: int) -> Value:
        normalized = weights.norm("attn_norm", x)
        if self.config.layers[index].mixer is Mixer.NONE:
            return x + self._feed_forward(normalized, weights, index)
        return x + self._mix(normalized, weights, index)

    def _feed_forward(self, x: Value, weights: Weights, index: int) -> Value:
        """In a pruned model, each layer has its own number of experts."""
        config = self.config.of_layer(index)
        if not config.experts:
            return feed_forward.dense(x, weights, config)
        experts = weights.shape("ffn_gate_inp.weight")[0]
        if not config.experts_used <= experts <= config.experts or (config.expert_groups and experts < config.experts):
            raise FormatError(f"layer {index} has {experts} experts, and the file's keys do not fit that")
        return feed_forward.mixture_of_experts(x, weights, replace(config, experts=experts))


def _state_space(keys: Keys) -> dict[str, Any]:
    """Its settings."""
    key_heads, heads = keys.recurrent_heads()
    width = keys.count("ssm.inner_size")
    if width % heads or (key_heads > 1 and width // key_heads > _WIDEST_GROUP):
        raise FormatError(f"cannot share a state space of width {width} among {heads} heads in {key_heads} groups")
    return {
        "scan": ScanShape(key_heads, keys.count("ssm.state_size", most=MAX_HEAD_SIZE), heads, width // heads),
        "convolution_length": keys.count("ssm.conv_kernel", most=MAX_CONVOLUTION),
    }


def mamba2(keys: Keys) -> Config:
    layers = (_RECURRENT,) * keys.layer_count
    return keys.config(network=OneBranch, layers=layers, heads=Heads(1, 1, 2), **_state_space(keys))


def granitehybrid(keys: Keys) -> Config:
    """Granite 4. The layers that have key-value heads are attention."""
    config = granite(keys)
    pairs = zip(config.layers, keys.each_layer("attention.head_count_kv"), strict=True)
    layers = tuple(layer if heads else _RECURRENT for layer, heads in pairs)
    return replace(config, layers=layers, **_state_space(keys))


def nemotron_h(keys: Keys) -> Config:
    """With experts or without. Attention is told nothing of positions: the recurrent layers know the order."""
    experts = keys.count("expert_count", 0)
    used = keys.each_layer("expert_used_count") if experts else [0] * keys.layer_count
    if experts and not 0 < max(used) <= experts:
        raise FormatError(f"cannot use {max(used)} of {experts} experts")
    sizes = zip(keys.each_layer("attention.head_count_kv"), keys.each_layer("feed_forward_length", 0), strict=True)
    layers = []
    for index, (heads, hidden) in enumerate(sizes):
        if hidden:
            layers.append(LayerConfig(None, mixer=Mixer.NONE, experts_used=used[index] if len(set(used)) > 1 else None))
        else:
            layers.append(LayerConfig(None) if heads else _RECURRENT)
    return keys.config(
        network=OneBranch,
        layers=tuple(layers),
        usual_epsilon=keys.real("attention.layer_norm_epsilon", 1e-5),
        activation="squared_relu",
        gated=False,
        experts_used=max(used),
        expert_gating="sigmoid",
        normalize_experts=keys.flag("expert_weights_norm", False),
        **_state_space(keys),
    )
