"""Granite: a Llama, with experts or without, and four constant factors. From version 4 on, it may be a hybrid."""

from math import inf, prod

import numpy as np

from qcandle.convert.families import experts, parts
from qcandle.convert.families.llama import llama
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation, change
from qcandle.convert.weights import Weight
from qcandle.models.keys import MAX_CONVOLUTION

_FACTORS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_EXPERTS = experts.names("block_sparse_moe.experts") | {
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}
_SHARED_EXPERT = {"shared_mlp.input_linear": "ffn_gate_up_shexp", "shared_mlp.output_linear": "ffn_down_shexp"}
_STATE_SPACE = {
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
}


def granite(config: Settings) -> Translation:
    factors = {ours: config.number(theirs, 1.0) for ours, theirs in _FACTORS.items()}
    return llama(config).extended(factors, architecture="granite")


def granite_moe(config: Settings) -> Translation:
    """It may have a shared expert too."""
    keys = experts.counts(config, "num_local_experts")
    if shared := config.count("shared_intermediate_size", 0, least=0):
        keys["expert_shared_feed_forward_length"] = shared
    edits = [experts.stack(keys["expert_count"]), experts.split_gates("_exps", "_shexp")]
    return granite(config).extended(keys, _EXPERTS | _SHARED_EXPERT, edits, architecture="granitemoe")


def with_shared_network(translation: Translation) -> Translation:
    """Without experts, Granite 4 calls its one feed-forward network shared."""
    names = {name: ours.removesuffix("_shexp") for name, ours in _SHARED_EXPERT.items()}
    return translation.extended(names=names, edits=[experts.split_gates("")])


def _as_vector(weight: Weight) -> Weight:
    return weight.reshaped(prod(weight.shape))


def _with_state_space(translation: Translation, config: Settings, is_recurrent: list[bool]) -> Translation:
    """Mamba-2 in the layers that GGUF marks by having no key-value heads."""
    config.only("mamba_proj_bias", [False])
    config.only("mamba_conv_bias", [True])
    config.only("normalization_function", ["rmsnorm"])
    config.only("time_step_limit", [[0, inf], [0, {"__float__": "Infinity"}]])
    width = config.count("mamba_expand", 2) * config.count("hidden_size")
    groups = config.count("mamba_n_groups", 1)
    length = config.count("mamba_d_conv", 4, most=MAX_CONVOLUTION)
    key_value_heads = translation.keys["attention.head_count_kv"]
    keys = {
        "attention.head_count_kv": [0 if flag else key_value_heads for flag in is_recurrent],
        "ssm.conv_kernel": length,
        "ssm.state_size": config.count("mamba_d_state", 256),
        "ssm.group_count": groups,
        "ssm.inner_size": width,
        "ssm.time_step_rank": config.count("mamba_n_heads", 128),
    }
    edits = [
        *parts.recurrence(length),
        change(r"\.ssm_[ad]$", lambda of_heads: of_heads.mapped(np.asarray).reshaped(of_heads.shape[0], 1), _as_vector),
        change(r"\.ssm_norm\.", lambda weight: weight.reshaped(groups, width // groups), _as_vector),
    ]
    return translation.extended(keys, _STATE_SPACE, edits, architecture="granitehybrid")


def granite4(config: Settings) -> Translation:
    """Any of its layers may be recurrent."""
    if config.count("num_local_experts", 8, least=0):
        translation = granite_moe(config.with_defaults(num_local_experts=8, shared_intermediate_size=1024))
    else:
        keys = {"feed_forward_length": config.count("shared_intermediate_size", 1024)}
        translation = with_shared_network(granite(config).extended(keys))
    has_rope = config.get("position_embedding_type", str, None) == "rope"
    translation = translation.extended({"rope.scaling.finetuned": has_rope})  # which is what llama.cpp reads it as
    is_recurrent = parts.layers_of(parts.RECURRENT, config, [True] * parts.layer_count(config))
    return _with_state_space(translation, config, is_recurrent) if any(is_recurrent) else translation
