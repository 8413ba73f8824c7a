"""gpt-oss: experts with biases and clipped gates, and attention with sinks."""

from dataclasses import replace

from qcandle.models.config import Config, LayerConfig
from qcandle.models.keys import Keys


def gpt_oss(keys: Keys) -> Config:
    """The published models blend YaRN's frequencies between fractions of pairs. Their first files do not say so."""
    rope = keys.rope(half_split=True)
    if rope.yarn:
        rope = replace(rope, yarn=rope.yarn._replace(whole_pairs=keys.flag("rope.scaling.yarn_truncate", False)))
    local_rope = replace(rope, base=keys.local_base(rope.base))
    local = LayerConfig(local_rope, keys.count("attention.sliding_window"))
    return keys.config(
        layers=tuple(local if flag else LayerConfig(rope) for flag in keys.local_layers(2)),
        activation="clipped_gelu",
        up_activation="clipped_plus_one",
        ffn_norm_name="post_attention_norm",
    )
