"""Llama, and the families that differ from it in little. Mistral and Mixtral files call themselves llama."""

from qcandle.models.config import Config, LayerConfig, QueryKeyNorm
from qcandle.models.keys import Keys


def llama(keys: Keys) -> Config:
    return keys.config()


def mistral3(keys: Keys) -> Config:
    return keys.config(query_sharpening=keys.real("attention.temperature_scale", 0.0))


def smollm3(keys: Keys) -> Config:
    """Every fourth layer is told nothing of positions."""
    rope = keys.rope(half_split=False)
    return keys.config(layers=tuple(LayerConfig(rope if n % 4 else None) for n in range(1, keys.layer_count + 1)))


def seed_oss(keys: Keys) -> Config:
    return keys.config(half_split=True, ffn_norm_name="post_attention_norm")


def minimax_m2(keys: Keys) -> Config:
    return keys.config(half_split=True, query_key_norm=QueryKeyNorm.WHOLE_ROWS, expert_gating=keys.gating())
