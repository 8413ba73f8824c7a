"""Hunyuan."""

from dataclasses import replace

from qcandle.models.config import Config, LayerConfig, QueryKeyNorm
from qcandle.models.keys import Keys


def hunyuan_dense(keys: Keys) -> Config:
    """`alpha` stretches the context by raising RoPE's base."""
    rope = keys.rope(half_split=True)
    size = keys.heads().size
    stretched = replace(rope, base=rope.base * keys.real("rope.scaling.alpha", 1.0) ** (size / max(size - 2, 1)))
    return keys.config(
        layers=(LayerConfig(stretched),) * keys.layer_count, query_key_norm=QueryKeyNorm.HEADS_AFTER_ROPE
    )


def hunyuan_moe(keys: Keys) -> Config:
    return keys.config(half_split=True, query_key_norm=QueryKeyNorm.HEADS_AFTER_ROPE)
