"""Phi-2, and Phi-3 and its successors."""

from qcandle.models.config import Config
from qcandle.models.keys import Keys


def phi2(keys: Keys) -> Config:
    return keys.config(half_split=True, layer_norm=True, parallel=True, activation="gelu", gated=False)


def phi3(keys: Keys) -> Config:
    """Files state a sliding window that the models were not all trained with. llama.cpp ignores it too."""
    return keys.config(half_split=True)
