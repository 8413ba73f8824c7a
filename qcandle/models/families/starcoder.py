"""StarCoder 2."""

from qcandle.models.config import Config
from qcandle.models.keys import Keys


def starcoder2(keys: Keys) -> Config:
    return keys.config(half_split=True, layer_norm=True, activation="gelu", gated=False)
