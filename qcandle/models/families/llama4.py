"""Llama 4. Three layers in four see only their own chunk of the text. The fourth sees all, with no positions."""

from dataclasses import replace

from qcandle.graph.operations import (
    Attend,
    Combine,
    HeadNorm,
    MemorySlot,
    Remember,
    Rotate,
    ScaleRows,
    Shares,
    Sharpening,
    Spread,
)
from qcandle.graph.values import Value
from qcandle.models import feed_forward, mixers
from qcandle.models.config import Config, LayerConfig, QueryKeyNorm
from qcandle.models.decoder import Decoder
from qcandle.models.keys import Keys
from qcandle.models.weights import Weights

_CHUNK = 8192
_MAVERICKS_EXPERTS = 128  # the one model that does not normalize its queries and keys, which no key says


class Llama4(Decoder):
    def _attention(self, x: Value, weights: Weights, index: int) -> Value:
        config = self.config
        heads = config.heads
        layer = config.layers[index]
        q, k, v, _ = mixers.projections(x, weights, config)
        sharpening = Sharpening()
        if rope := self._ropes[layer.rope]:
            q, k = (Rotate(part, rope, heads.size) for part in (q, k))
            if config.query_key_norm is QueryKeyNorm.HEADS_AFTER_ROPE:
                q, k = (HeadNorm(part, None, config.norm_epsilon, heads.size) for part in (q, k))
        else:
            sharpening = Sharpening(config.query_sharpening, config.original_length, first=1)
        memory = Remember(k, v, MemorySlot(heads.key_value, heads.size))
        mixed = Attend(q, memory, heads, config.query_scale, layer.window, sharpening=sharpening, chunked=True)
        return weights.linear("attn_output", mixed, x.width)

    def _feed_forward(self, x: Value, weights: Weights, index: int) -> Value:
        """An expert's weight scales its input, not its answer."""
        config = self.config
        if not config.experts or "ffn_gate_inp.weight" not in weights:
            return feed_forward.dense(x, weights, config)
        routes = feed_forward.routed(weights.linear("ffn_gate_inp", x, config.experts), weights, config)
        spread = ScaleRows(Spread(x, routes), Shares(routes))
        mixed = Combine(feed_forward.answers(spread, routes, weights, config), routes, weighted=False)
        return mixed + feed_forward.dense(x, weights, config, "_shexp")


def llama4(keys: Keys) -> Config:
    rope = keys.rope(half_split=False)
    layers = [LayerConfig(rope)] * keys.layer_count
    if keys.raw("attention.sliding_window") != 0:  # MobileLLM has that, and is plain in every layer
        chunk = keys.count("attention.sliding_window", _CHUNK)
        local_rope = replace(rope, base=keys.local_base(rope.base))
        layers = [
            LayerConfig((local_rope if is_local else rope) if number % 4 else None, chunk if is_local else None)
            for number, is_local in enumerate(keys.local_layers(4), 1)
        ]
    is_maverick = keys.count("expert_count", 0) == _MAVERICKS_EXPERTS
    return keys.config(
        network=Llama4,
        layers=tuple(layers),
        query_key_norm=QueryKeyNorm.NOTHING if is_maverick else QueryKeyNorm.HEADS_AFTER_ROPE,
        query_sharpening=keys.real_or_zero("attention.temperature_scale", 0.1),
        original_length=keys.count("attention.temperature_length", _CHUNK),
        expert_gating="sigmoid",
        normalize_experts=False,
    )
