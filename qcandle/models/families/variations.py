"""Families that are a Llama with a change or two, and have no relatives here."""

from dataclasses import replace

from qcandle.models.config import Config, LayerConfig, QueryKeyNorm
from qcandle.models.keys import Keys


def half_split_llama(keys: Keys) -> Config:
    return keys.config(half_split=True)


def arcee(keys: Keys) -> Config:
    return keys.config(activation="squared_relu", gated=False)


def nemotron(keys: Keys) -> Config:
    """Nemotron-4 and Minitron, and Jais 2."""
    return keys.config(half_split=True, layer_norm=True, activation="squared_relu", gated=False)


def orion(keys: Keys) -> Config:
    return keys.config(half_split=True, layer_norm=True)


def codeshell(keys: Keys) -> Config:
    return keys.config(half_split=True, layer_norm=True, activation="gelu", gated=False)


def maincoder(keys: Keys) -> Config:
    return keys.config(query_key_norm=QueryKeyNorm.HEADS_AFTER_ROPE)


def minicpm(keys: Keys) -> Config:
    """Its first files leave out the three factors."""
    return keys.config(
        embedding_scale=keys.real("embedding_scale", 12.0),
        branch_scale=keys.real("residual_scale", 1.4 * keys.layer_count**-0.5),
        logit_scale=1 / keys.real("logit_scale", keys.count("embedding_length") / 256),
    )


def exaone4(keys: Keys) -> Config:
    """In the 32B model most layers have a window, and the others are told nothing of positions."""
    config = keys.config(half_split=True, query_key_norm=QueryKeyNorm.HEADS, pre_norms=False, post_norms=True)
    if keys.layer_count != 64 and not any(keys.windows()):
        return config
    local = LayerConfig(keys.rope(half_split=True), keys.count("attention.sliding_window", 4096))
    return replace(config, layers=tuple(local if flag else LayerConfig(None) for flag in keys.local_layers(4)))


def ernie4_5_moe(keys: Keys) -> Config:
    return keys.config(dense_layers=keys.count("leading_dense_block_count", 0))


def bailingmoe(keys: Keys) -> Config:
    """Ling."""
    return keys.config(normalize_experts=keys.flag("expert_weights_norm", False))


def bailingmoe2(keys: Keys) -> Config:
    """Ling 2, and dots.llm1."""
    return keys.config(
        half_split=True,
        query_key_norm=QueryKeyNorm.HEADS,
        dense_layers=keys.count("leading_dense_block_count", 0),
        expert_gating=keys.gating(),
        normalize_experts=keys.flag("expert_weights_norm", False),
    )
