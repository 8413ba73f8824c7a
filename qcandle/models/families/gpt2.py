"""GPT-2."""

from qcandle.models.config import Config, LayerConfig
from qcandle.models.keys import Keys


def gpt2(keys: Keys) -> Config:
    layers = (LayerConfig(rope=None),) * keys.layer_count
    return keys.config(layers=layers, learned_positions=True, layer_norm=True, activation="gelu", gated=False)
