"""Granite: a Llama, with experts or without, and four constant factors."""

from dataclasses import replace

from qcandle.models.config import Config, LayerConfig
from qcandle.models.keys import Keys


def granite(keys: Keys) -> Config:
    config = keys.config(
        embedding_scale=keys.real("embedding_scale", 1.0),
        query_scale=keys.real("attention.scale", keys.heads().size ** -0.5),
        branch_scale=keys.real("residual_scale", 1.0),
        logit_scale=1 / keys.real("logit_scale", 1.0),
    )
    has_rope = keys.flag("rope.scaling.finetuned", True)  # which is what these files use that key for
    return config if has_rope else replace(config, layers=(LayerConfig(rope=None),) * keys.layer_count)
