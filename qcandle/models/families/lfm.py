"""LFM2: short convolutions, with attention in the layers that have key-value heads."""

from dataclasses import replace

from qcandle.models.config import Config, LayerConfig, Mixer, QueryKeyNorm
from qcandle.models.keys import MAX_CONVOLUTION, Keys


def lfm2(keys: Keys) -> Config:
    attention = LayerConfig(keys.rope(half_split=True), keys.count("attention.sliding_window", None))
    convolution = LayerConfig(None, mixer=Mixer.SHORT_CONVOLUTION)
    return keys.config(
        layers=tuple(attention if heads else convolution for heads in keys.each_layer("attention.head_count_kv")),
        query_key_norm=QueryKeyNorm.HEADS,
        convolution_length=keys.count("shortconv.l_cache", most=MAX_CONVOLUTION),
        output_norm_name="token_embd_norm",
    )


def lfm2moe(keys: Keys) -> Config:
    return replace(lfm2(keys), expert_gating=keys.gating(), dense_layers=keys.count("leading_dense_block_count", 0))
