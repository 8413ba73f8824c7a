"""Gemma 4. The small models share their caches and have an embedding for each layer, and one large one has experts."""

from dataclasses import replace

from qcandle.errors import FormatError
from qcandle.graph.operations import (
    Apply,
    Attend,
    Columns,
    Embed,
    HeadNorm,
    Heads,
    Linear,
    MemorySlot,
    Norm,
    Remember,
    Rotate,
)
from qcandle.graph.rope import Rope, RopeConfig
from qcandle.graph.values import Value
from qcandle.models import feed_forward
from qcandle.models.config import Config, LayerConfig
from qcandle.models.decoder import Decoder
from qcandle.models.keys import MAX_HEAD_SIZE, Keys, checked_heads
from qcandle.models.weights import Weights


class Gemma4(Decoder):
    def _embeddings(self, weights: Weights) -> Value:
        x = super()._embeddings(weights)
        self._memories: dict[int, Value] = {}
        self._for_layers = self._layer_embeddings(x, weights) if "per_layer_token_embd.weight" in weights else None
        return x

    def _layer_embeddings(self, x: Value, weights: Weights) -> Value:
        """A short vector for each layer, side by side: half from a table, and half from the token's embedding."""
        size = weights.shape("per_layer_proj_norm.weight")[0]
        if size > MAX_HEAD_SIZE:
            raise FormatError(f"a layer's own embedding can have {MAX_HEAD_SIZE} dimensions, not {size}")
        width = size * len(self.config.layers)
        looked_up = Embed(weights.parameter("per_layer_token_embd.weight", self.vocabulary_size, width)) * size**0.5
        projected = weights.linear("per_layer_model_proj", x, width) * x.width**-0.5
        return (looked_up + weights.head_norm("per_layer_proj_norm", projected, size)) * 0.5**0.5

    def _block(self, x: Value, weights: Weights, index: int) -> Value:
        x = x + self._mix(weights.norm("attn_norm", x), weights, index)
        y = feed_forward.dense(weights.norm("ffn_norm", x), weights, self.config)
        if self.config.experts and "ffn_gate_inp.weight" in weights:
            y = weights.norm("post_ffw_norm_1", y) + weights.norm("post_ffw_norm_2", self._experts(x, weights))
        x = x + weights.norm("post_ffw_norm", y)
        if self._for_layers:
            size = self._for_layers.width // len(self.config.layers)
            own = Columns(self._for_layers, index * size, (index + 1) * size)
            gated = Apply(weights.linear("inp_gate", x, size), self.config.activation) * own
            x = x + weights.norm("post_norm", weights.linear("proj", gated, x.width))
        if "layer_output_scale.weight" in weights:
            x = x * weights.constants("layer_output_scale.weight", 1)[0]
        return x

    def _attention(self, x: Value, weights: Weights, index: int) -> Value:
        layer = self.config.layers[index]
        heads = self.config.of_layer(index).heads
        rope = self._ropes[layer.rope]
        assert rope
        q = Rotate(weights.head_norm("attn_q_norm", _projected("q", x, weights, heads), heads.size), rope, heads.size)
        if layer.memory_of is None:
            memory = self._memories[index] = self._remembered(x, weights, heads, rope)
        else:
            memory = self._memories[layer.memory_of]
            for name in ("attn_k", "attn_v", "attn_k_norm"):
                weights.skip(name)
        return weights.linear("attn_output", Attend(q, memory, heads, self.config.query_scale, layer.window), x.width)

    def _remembered(self, x: Value, weights: Weights, heads: Heads, rope: Rope) -> Value:
        """A layer that has no matrix for its values uses that of its keys."""
        k = _projected("k", x, weights, heads)
        v = _projected("v", x, weights, heads) if "attn_v.weight" in weights or "attn_qkv.weight" in weights else k
        return Remember(
            Rotate(weights.head_norm("attn_k_norm", k, heads.size), rope, heads.size),
            HeadNorm(v, None, self.config.norm_epsilon, heads.size),
            MemorySlot(heads.key_value, heads.size),
        )

    def _experts(self, x: Value, weights: Weights) -> Value:
        """The router has a norm of its own, whose weight is stored as its `scale`."""
        config = self.config
        normalized = Norm(x, weights.parameter("ffn_gate_inp.scale", x.width), None, config.norm_epsilon, False)
        logits = Linear(normalized, weights.parameter("ffn_gate_inp.weight", config.experts, x.width)) * x.width**-0.5
        routes = feed_forward.routed(logits, weights, config)
        return feed_forward.mixture(weights.norm("pre_ffw_norm_2", x), routes, weights, config)


def _projected(part: str, x: Value, weights: Weights, heads: Heads) -> Value:
    rows = {"q": heads.query * heads.size, "k": heads.key_value * heads.size, "v": heads.key_value * heads.size}
    if "attn_qkv.weight" in weights:
        return weights.stacked("attn_qkv", x, *rows.values())["qkv".index(part)]
    return weights.linear(f"attn_{part}", x, rows[part])


def _layers(keys: Keys) -> list[LayerConfig]:
    """Those with a window have smaller heads, and may have more of them."""
    size = keys.count("attention.key_length")
    value_size = keys.count("attention.value_length", size)
    rope = keys.rope(half_split=True, size=size)
    local_size = keys.count("attention.key_length_swa", size)
    local_value_size = keys.count("attention.value_length_swa", local_size)
    rotated = keys.count("rope.dimension_count_swa", min(rope.dimensions, local_size), most=local_size)
    if rotated % 2:
        raise FormatError(f"cannot rotate {rotated} dimensions in pairs")
    local_rope = RopeConfig(rotated, keys.local_base(10000.0), half_split=True, takes_factors=False)
    window = keys.count("attention.sliding_window")

    queries = keys.each_layer("attention.head_count")
    counts = zip(queries, keys.each_layer("attention.head_count_kv", max(queries)), strict=True)
    return [
        LayerConfig(local_rope, window, heads=checked_heads(*count, local_size, local_value_size))
        if is_local
        else LayerConfig(rope, heads=checked_heads(*count, size, value_size))
        for is_local, count in zip(keys.local_layers(6), counts, strict=True)
    ]


def _sharing(layers: list[LayerConfig], shared: int) -> tuple[LayerConfig, ...]:
    """The last so many read the cache of the last layer of their kind that has one."""
    own = layers[: len(layers) - shared]
    last_of = {(layer.window, layer.heads): index for index, layer in enumerate(own)}
    try:
        return *own, *(replace(layer, memory_of=last_of[layer.window, layer.heads]) for layer in layers[len(own) :])
    except KeyError:
        raise FormatError("a layer that shares a cache has no earlier layer of its kind") from None


def gemma4(keys: Keys) -> Config:
    layers = _layers(keys)
    return keys.config(
        network=Gemma4,
        layers=_sharing(layers, keys.count("attention.shared_kv_layers", 0, most=len(layers))),
        heads=layers[-1].heads,
        query_scale=1.0,
        post_norms=True,
        activation="gelu",
        embedding_scale=keys.count("embedding_length") ** 0.5,
        logit_cap=keys.real_or_zero("final_logit_softcapping", 30.0) or None,
    )
