"""Qwen 3.5 and 3.6, with experts or without. Most of their layers have the gated delta rule in place of attention."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.families import parts
from qcandle.convert.families.qwen import with_experts
from qcandle.convert.rotary import rope_settings, translate_rope
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Edit, Translation, reorder
from qcandle.models.keys import MAX_CONVOLUTION, MAX_HEAD_SIZE

_NAMES = parts.NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}
_SHARED_EXPERT = {f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
_MAX_HEADS = 4096


def _delta_rule(config: Settings) -> dict[str, Any]:
    size = config.count("linear_key_head_dim", 128, most=MAX_HEAD_SIZE)
    if config.count("linear_value_head_dim", 128) != size:
        raise config.refusal("linear_value_head_dim", f"but must equal linear_key_head_dim, {size}")
    key_heads = config.count("linear_num_key_heads", 16)
    heads = config.count("linear_num_value_heads", 32, most=_MAX_HEADS)
    if heads % key_heads:
        raise config.refusal("linear_num_key_heads", f"which does not divide linear_num_value_heads, {heads}")
    period = config.count("full_attention_interval", 4)
    return {
        "ssm.conv_kernel": config.count("linear_conv_kernel_dim", 4, most=MAX_CONVOLUTION),
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
        "full_attention_interval": period,
        "attention.recurrent_layers": parts.layers_of(parts.RECURRENT, config, parts.all_but_every(period, config)),
    }


def _deal_value_heads(key_heads: int, heads: int, size: int) -> list[Edit]:
    """transformers keeps the value heads of one key head together. In GGUF, value head h has key head h % key_heads."""

    def order(head_rows: int) -> NDArray[Any]:
        return np.arange(heads * head_rows).reshape(key_heads, -1, head_rows).swapaxes(0, 1).ravel()

    before_values = 2 * key_heads * size
    after_queries_and_keys = np.concatenate([np.arange(before_values), before_values + order(size)])
    return [
        reorder(r"\.(attn_qkv|ssm_conv1d)\.", after_queries_and_keys),
        reorder(r"\.attn_gate\.", order(size)),
        reorder(r"\.ssm_(alpha|beta|dt|a)\b", order(1)),
        reorder(r"\.ssm_out\.weight", order(size), axis=1),
    ]


def _sections(config: Settings) -> list[int]:
    """How the rotary pairs are shared among an image's axes. Text has no use for it, but llama.cpp asks."""
    rope = rope_settings(config)
    sections: list[int] = rope.get("mrope_section", list, [11, 11, 10])
    if len(sections) != 3 or not all(type(pairs) is int and 0 <= pairs <= MAX_HEAD_SIZE for pairs in sections):
        raise rope.refusal("mrope_section", "but must be three counts")
    return [*sections, 0]


def qwen35(config: Settings) -> Translation:
    config = config.with_defaults(max_position_embeddings=32768, head_dim=256, partial_rotary_factor=0.25)
    config.only("hidden_act", parts.SILUS)
    config.only("output_gate_type", parts.SILUS)
    config.only("attn_output_gate", [True])
    delta = _delta_rule(config)
    rope, _ = translate_rope(config, parts.head_size(config), kinds=["default", "linear", "yarn"], may_be_partial=True)
    edits = [
        *parts.recurrence(delta["ssm.conv_kernel"]),
        parts.add_one(r"(?<!ssm_)norm\.weight"),
        *_deal_value_heads(delta["ssm.group_count"], delta["ssm.time_step_rank"], delta["ssm.state_size"]),
    ]
    keys = parts.sizes(config) | delta | rope | {"rope.dimension_sections": _sections(config)}
    return Translation("qwen35", keys, _NAMES, edits)


def qwen35_moe(config: Settings) -> Translation:
    shared = config.count("shared_expert_intermediate_size")
    translation = with_experts(qwen35(config.with_defaults(intermediate_size=shared)), config)
    names = _SHARED_EXPERT | {"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}
    return translation.extended({"expert_shared_feed_forward_length": shared}, names, architecture="qwen35moe")
