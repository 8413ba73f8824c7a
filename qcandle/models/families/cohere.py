"""Command R, and its successors."""

from dataclasses import replace

from qcandle.models.config import Config, LayerConfig
from qcandle.models.keys import Keys


def command_r(keys: Keys) -> Config:
    return keys.config(layer_norm=True, parallel=True, logit_scale=keys.real("logit_scale", 1.0))


def cohere2(keys: Keys) -> Config:
    """Most layers have a window. The others see the whole text, and are told nothing of positions."""
    local = LayerConfig(keys.rope(half_split=False), keys.count("attention.sliding_window"))
    layers = tuple(local if flag else LayerConfig(rope=None) for flag in keys.local_layers(4))
    return replace(command_r(keys), layers=layers)
