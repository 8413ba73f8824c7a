"""LFM2: short convolutions, with attention in the layers that have key-value heads."""

from qcandle.models.config import Config, LayerConfig, Mixer
from qcandle.models.keys import MAX_CONVOLUTION, Keys


def lfm2(keys: Keys) -> Config:
    attention = LayerConfig(keys.rope(half_split=True), keys.count("attention.sliding_window", None))
    convolution = LayerConfig(None, mixer=Mixer.SHORT_CONVOLUTION)
    return keys.config(
        layers=tuple(attention if heads else convolution for heads in keys.each_layer("attention.head_count_kv")),
        query_key_norms=True,
        convolution_length=keys.count("shortconv.l_cache", most=MAX_CONVOLUTION),
        output_norm_name="token_embd_norm",
    )
