"""OLMo 2 and 3, and OLMoE. Queries and keys are normalized over all their heads at once."""

from dataclasses import replace

from qcandle.graph.rope import RopeConfig
from qcandle.models.config import Config, LayerConfig, QueryKeyNorm
from qcandle.models.keys import Keys


def olmo2(keys: Keys) -> Config:
    """Norms come after the branches, not before. In OLMo 3 most layers have a window, and there no RoPE scaling."""
    config = keys.config(half_split=True, query_key_norm=QueryKeyNorm.WHOLE_ROWS, pre_norms=False, post_norms=True)
    if not (window := keys.count("attention.sliding_window", None)):
        return config
    rope = keys.rope(half_split=True)
    local = LayerConfig(RopeConfig(rope.dimensions, rope.base, half_split=True), window)
    return replace(config, layers=tuple(local if flag else LayerConfig(rope) for flag in keys.local_layers(4)))


def olmoe(keys: Keys) -> Config:
    return keys.config(half_split=True, query_key_norm=QueryKeyNorm.WHOLE_ROWS, normalize_experts=False)
