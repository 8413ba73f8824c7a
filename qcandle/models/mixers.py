"""The three ways in which a layer mixes positions. Attributes are named as the file's tensors are."""

from typing import Protocol

import numpy as np

from qcandle.backends.cpu.batch import Batch
from qcandle.backends.cpu.layers.attention import Attention, attend
from qcandle.backends.cpu.layers.linear import linear
from qcandle.backends.cpu.layers.recurrent import Convolution, DeltaRule, convolve, delta_rule
from qcandle.backends.cpu.layers.rope import Rope
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Activations, prepare
from qcandle.backends.cpu.products.matrix import Matrix
from qcandle.models.config import Config, Mixer
from qcandle.models.weights import Weights, padded


class Mixing(Protocol):
    output: Matrix

    def __call__(self, plan: Plan, batch: Batch, x: Activations) -> Activations:
        """What `output` then projects."""


class SelfAttention:
    def __init__(self, config: Config, weights: Weights, index: int, rope: Rope | None) -> None:
        name = f"blk.{index}"
        width = config.width
        heads = config.heads
        queries = heads.query * heads.size
        keys = heads.key_value * heads.size
        if f"{name}.attn_qkv.weight" in weights and not config.attention_gate:
            self.attn_qkv = weights.stacked(f"{name}.attn_qkv", [queries, keys, keys], width)
        else:
            k, v = (weights.matrix(f"{name}.attn_{which}", keys, width) for which in "kv")
            self.attn_qkv = [*self._queries(config, weights, f"{name}.attn_q")]
            self.attn_qkv[1:1] = k, v
        self.output = weights.matrix(f"{name}.attn_output", width, queries)
        has_norms = config.query_key_norms
        self.attention = Attention(
            slot=sum(layer.mixer is Mixer.ATTENTION for layer in config.layers[:index]),
            heads=heads,
            scale=config.query_scale,
            rope=rope,
            window=config.layers[index].window,
            cap=config.attention_cap,
            query_norm=weights.head_norm(f"{name}.attn_q_norm", heads.size) if has_norms else None,
            key_norm=weights.head_norm(f"{name}.attn_k_norm", heads.size) if has_norms else None,
            sharpening=(config.query_sharpening, config.original_length),
        )

    @staticmethod
    def _queries(config: Config, weights: Weights, name: str) -> list[Matrix]:
        """The query projection, and the gate's if there is one."""
        rows = config.heads.query * config.heads.size
        if not config.attention_gate:
            return [weights.matrix(name, rows, config.width)]
        is_gate = np.arange(weights.shape(f"{name}.weight")[0]) // config.heads.size % 2
        return weights.parts(name, 2 * rows, config.width, np.flatnonzero(is_gate == 0), np.flatnonzero(is_gate))

    def __call__(self, plan: Plan, batch: Batch, x: Activations) -> Activations:
        return attend(plan, batch, self.attention, *linear(plan, "q, k and v", x, *self.attn_qkv))


def _convolution(weights: Weights, name: str, channels: int) -> Convolution:
    taps = np.ascontiguousarray(padded(weights.array(name, channels, weights.config.convolution_length)).T)
    return Convolution(taps, weights.reserve_state(taps[1:].size))


class ShortConvolution:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        name = f"blk.{index}.shortconv"
        width = config.width
        self.in_proj = weights.stacked(f"{name}.in_proj", [width] * 3, width)
        self.conv = _convolution(weights, f"{name}.conv.weight", width)
        self.output = weights.matrix(f"{name}.out_proj", width, width)

    def __call__(self, plan: Plan, batch: Batch, x: Activations) -> Activations:
        before, after, values = linear(plan, "mixer input", x, *self.in_proj)
        convolve(plan, batch, self.conv, values, before, after)
        return prepare(plan, values)


class GatedDeltaNet:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        assert config.delta
        name = f"blk.{index}"
        width = config.width
        shape = config.delta
        heads = shape.value_heads
        values = shape.value_heads * shape.size
        if f"{name}.attn_qkv_gate.weight" in weights:
            self.inputs = weights.stacked(f"{name}.attn_qkv_gate", [shape.channels, values], width)
        else:
            self.inputs = [
                weights.matrix(f"{name}.attn_qkv", shape.channels, width),
                weights.matrix(f"{name}.attn_gate", values, width),
            ]
        if f"{name}.ssm_beta_alpha_cat.weight" in weights:
            self.inputs += weights.stacked(f"{name}.ssm_beta_alpha_cat", [heads, heads], width)
        else:
            self.inputs += [weights.matrix(f"{name}.ssm_{which}", heads, width) for which in ("beta", "alpha")]
        self.shape = shape
        self.ssm_conv1d = _convolution(weights, f"{name}.ssm_conv1d.weight", shape.channels)
        self.rule = DeltaRule(
            rate_bias=weights.array(f"{name}.ssm_dt.bias", heads),
            log_decay=weights.array(f"{name}.ssm_a", heads),
            norm=weights.head_norm(f"{name}.ssm_norm", shape.size),
            state=weights.reserve_state(values * shape.size),
        )
        self.output = weights.matrix(f"{name}.ssm_out", width, values)

    def __call__(self, plan: Plan, batch: Batch, x: Activations) -> Activations:
        qkv, gate, betas, rates = linear(plan, "mixer input", x, *self.inputs)
        convolve(plan, batch, self.ssm_conv1d, qkv)
        return prepare(plan, delta_rule(plan, batch, self.shape, self.rule, qkv, gate, betas, rates))


def mixer(config: Config, weights: Weights, index: int, rope: Rope | None) -> Mixing:
    match config.layers[index].mixer:
        case Mixer.ATTENTION:
            return SelfAttention(config, weights, index, rope)
        case Mixer.SHORT_CONVOLUTION:
            return ShortConvolution(config, weights, index)
        case Mixer.DELTA_RULE:
            return GatedDeltaNet(config, weights, index)
