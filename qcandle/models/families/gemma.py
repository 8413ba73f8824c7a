"""Gemma. From version 2 on, most layers see only a window of the text."""

from dataclasses import replace

from qcandle.graph.rope import RopeConfig
from qcandle.models.config import Config, LayerConfig, QueryKeyNorm
from qcandle.models.keys import Keys


def gemma(keys: Keys) -> Config:
    return keys.config(half_split=True, activation="gelu", embedding_scale=keys.count("embedding_length") ** 0.5)


def _gemma(keys: Keys, *, period: int, window: int | None, local_rope: RopeConfig, layers_of_27b: int) -> Config:
    config = keys.config(half_split=True, activation="gelu", post_norms=True)
    is_local = keys.local_layers(period)
    local = LayerConfig(replace(local_rope, base=keys.local_base(local_rope.base)), window)
    # The 27B models scale queries by another size than their heads have, and no key says so.
    size = config.width // config.heads.query if keys.layer_count == layers_of_27b else config.heads.size
    layers = tuple(local if flag and window else LayerConfig(config.layers[0].rope) for flag in is_local)
    return replace(config, layers=layers, query_scale=size**-0.5, embedding_scale=config.width**0.5)


def gemma2(keys: Keys) -> Config:
    window = keys.count("attention.sliding_window", 4096)
    rope = keys.rope(half_split=True)
    return replace(
        _gemma(keys, period=2, window=window, local_rope=rope, layers_of_27b=46),
        attention_cap=keys.real("attn_logit_softcapping", 50.0),
        logit_cap=keys.real("final_logit_softcapping", 30.0),
    )


def gemma3(keys: Keys) -> Config:
    window = keys.count("attention.sliding_window", None)
    rope = RopeConfig(keys.rope(half_split=True).dimensions, 10000.0, half_split=True)
    return replace(
        _gemma(keys, period=6, window=window, local_rope=rope, layers_of_27b=62),
        query_key_norm=QueryKeyNorm.HEADS,
        logit_cap=keys.real("final_logit_softcapping", None),
    )
