"""The ways in which a layer passes information between positions."""

import numpy as np

from qcandle.graph.operations import (
    Apply,
    Attend,
    AttendBothWays,
    Columns,
    Convolve,
    DeltaRule,
    DeltaShape,
    HeadNorm,
    MemorySlot,
    Remember,
    Rotate,
    Scan,
    Sharpening,
    StateSlot,
)
from qcandle.graph.rope import Rope
from qcandle.graph.values import Value
from qcandle.models.config import Config, QueryKeyNorm
from qcandle.models.weights import Weights


def attention(x: Value, weights: Weights, config: Config, rope: Rope | None, window: int | None) -> Value:
    heads = config.heads
    q, k, v, gate = projections(x, weights, config)
    q = _prepared(q, "attn_q_norm", weights, config, rope)
    k = _prepared(k, "attn_k_norm", weights, config, rope)
    if not config.causal:
        return weights.linear("attn_output", AttendBothWays(q, k, v, heads, config.query_scale, window), x.width)
    memory = Remember(k, v, MemorySlot(heads.key_value, heads.size))
    sharpening = Sharpening(config.query_sharpening, config.original_length)
    sinks = weights.optional("attn_sinks.weight", heads.query)
    mixed: Value = Attend(q, memory, heads, config.query_scale, window, config.attention_cap, sharpening, sinks)
    if gate:
        mixed = mixed * Apply(gate, "sigmoid")
    return weights.linear("attn_output", mixed, x.width)


def _prepared(x: Value, norm_name: str, weights: Weights, config: Config, rope: Rope | None) -> Value:
    """Queries or keys, normalized and rotated."""
    norm = config.query_key_norm
    size = config.heads.size
    if norm is QueryKeyNorm.WHOLE_ROWS:
        x = weights.norm(norm_name, x)
    if norm is QueryKeyNorm.HEADS or (norm is QueryKeyNorm.HEADS_IF_STORED and f"{norm_name}.weight" in weights):
        x = weights.head_norm(norm_name, x, size)
    if rope:
        x = Rotate(x, rope, size)
    if norm is QueryKeyNorm.HEADS_AFTER_ROPE:
        x = weights.head_norm(norm_name, x, size)
    return x


def projections(x: Value, weights: Weights, config: Config) -> tuple[Value, Value, Value, Value | None]:
    """Queries, keys, values, and perhaps a gate for the result."""
    query_rows = config.heads.query * config.heads.size
    key_rows = config.heads.key_value * config.heads.size
    if "attn_qkv.weight" in weights and config.attention_gate:
        rows = weights.parameter("attn_qkv.weight", 2 * (query_rows + key_rows), x.width).shape[0]
        by_head = np.arange(2 * query_rows).reshape(-1, 2, config.heads.size)  # each query is followed by its gate
        keys, values = slice(2 * query_rows, rows - key_rows), slice(rows - key_rows, rows)
        q, k, v, gate = weights.parts("attn_qkv", x, rows, by_head[:, 0].ravel(), keys, values, by_head[:, 1].ravel())
        return q, k, v, gate
    if "attn_qkv.weight" in weights:
        q, k, v = weights.stacked("attn_qkv", x, query_rows, key_rows, key_rows)
        return q, k, v, None
    k = weights.linear("attn_k", x, key_rows)
    v = weights.linear("attn_v", x, key_rows)
    if not config.attention_gate:
        return weights.linear("attn_q", x, query_rows), k, v, None
    q, gate = weights.interleaved("attn_q", x, config.heads.query, config.heads.size, config.heads.size)
    return q, k, v, gate


def _convolved(name: str, x: Value, weights: Weights, config: Config) -> Value:
    taps = weights.parameter(f"{name}.weight", x.width, config.convolution_length)
    slot = StateSlot((config.convolution_length - 1, x.width))
    return Convolve(x, taps, slot, weights.optional(f"{name}.bias", x.width))


def short_convolution(x: Value, weights: Weights, config: Config) -> Value:
    before, after, values = weights.stacked("shortconv.in_proj", x, x.width, x.width, x.width)
    mixed = _convolved("shortconv.conv", values * before, weights, config) * after
    return weights.linear("shortconv.out_proj", mixed, x.width)


def gated_delta_net(x: Value, weights: Weights, config: Config) -> Value:
    assert config.delta
    key_heads, heads, size, _ = config.delta
    key_rows = key_heads * size
    qkv, gate = _delta_inputs(x, weights, config.delta)
    if "ssm_ba.weight" in weights:
        betas, rates = weights.interleaved("ssm_ba", x, key_heads, heads // key_heads, heads // key_heads)
    else:
        betas, rates = _two_products(x, weights, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    qkv = Apply(_convolved("ssm_conv1d", qkv, weights, config), "silu")
    recalled = DeltaRule(
        queries=Columns(qkv, 0, key_rows),
        keys=Columns(qkv, key_rows, 2 * key_rows),
        values=Columns(qkv, 2 * key_rows, qkv.width),
        betas=betas,
        rates=rates,
        rate_bias=weights.parameter("ssm_dt.bias", heads),
        log_decay=weights.parameter("ssm_a", heads),
        shape=config.delta,
        epsilon=config.norm_epsilon,
        slot=StateSlot((heads, size, size)),
    )
    mixed = weights.head_norm("ssm_norm", recalled, size) * Apply(gate, "silu")
    return weights.linear("ssm_out", mixed, x.width)


def _delta_inputs(x: Value, weights: Weights, shape: DeltaShape) -> list[Value]:
    """Queries, keys and values side by side, and a gate for the result."""
    key_heads, heads, size, _ = shape
    key_rows = key_heads * size
    value_rows = heads * size
    if "ssm_in.weight" not in weights:
        return _two_products(x, weights, "attn_qkv_gate", attn_qkv=2 * key_rows + value_rows, attn_gate=value_rows)
    own = value_rows // key_heads  # the first files of Qwen3-Next have all four, for one key head after another
    *qkv, gate = weights.interleaved_rows("ssm_in", key_heads, size, size, own, own)
    return weights.parts("ssm_in", x, 2 * (key_rows + value_rows), np.concatenate(qkv), gate)


def _two_products(x: Value, weights: Weights, joint_name: str, **rows: int) -> list[Value]:
    """Some files keep the two matrices as one."""
    if f"{joint_name}.weight" in weights:
        return weights.stacked(joint_name, x, *rows.values())
    return [weights.linear(name, x, count) for name, count in rows.items()]


def state_space(x: Value, weights: Weights, config: Config) -> Value:
    """Mamba-2."""
    assert config.scan
    key_heads, key_size, heads, size = config.scan
    key_rows = key_heads * key_size
    value_rows = heads * size
    gate, vkq, rates = weights.stacked("ssm_in", x, value_rows, value_rows + 2 * key_rows, heads)
    vkq = Apply(_convolved("ssm_conv1d", vkq, weights, config), "silu")
    recalled = Scan(
        queries=Columns(vkq, value_rows + key_rows, vkq.width),
        keys=Columns(vkq, value_rows, value_rows + key_rows),
        values=Columns(vkq, 0, value_rows),
        rates=rates,
        rate_bias=weights.parameter("ssm_dt.bias", heads),
        log_decay=weights.parameter("ssm_a", heads),
        skip=weights.parameter("ssm_d", heads),
        shape=config.scan,
        slot=StateSlot((heads, key_size, size)),
    )
    mixed = recalled * Apply(gate, "silu")
    if key_heads == 1:
        mixed = weights.norm("ssm_norm", mixed)
    else:
        weight = weights.parameter("ssm_norm.weight", value_rows)
        mixed = HeadNorm(mixed, weight, config.norm_epsilon, value_rows // key_heads)
    return weights.linear("ssm_out", mixed, x.width)
