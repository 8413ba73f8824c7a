"""StarCoder 2."""

from qcandle.models.config import Config, LayerConfig
from qcandle.models.keys import Keys


def starcoder2(keys: Keys) -> Config:
    """The published models see 4096 positions. Their files do not say so, and llama.cpp lets them see all."""
    layer = LayerConfig(keys.rope(half_split=True), keys.count("attention.sliding_window", 4096))
    return keys.config(layers=(layer,) * keys.layer_count, layer_norm=True, activation="gelu", gated=False)
