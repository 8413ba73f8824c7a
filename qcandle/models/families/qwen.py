"""Qwen 2, 3 and 3.5."""

from dataclasses import replace

from qcandle.graph.operations import DeltaShape
from qcandle.models.config import Config, LayerConfig, Mixer
from qcandle.models.keys import MAX_CONVOLUTION, MAX_HEAD_SIZE, Keys


def qwen2(keys: Keys) -> Config:
    return keys.config(half_split=True)


def qwen3(keys: Keys) -> Config:
    """With experts or without."""
    return keys.config(half_split=True, query_key_norms=True)


def qwen35(keys: Keys) -> Config:
    """Three layers of the gated delta rule, then one of gated attention."""
    is_recurrent = keys.all_but_every(4, "full_attention_interval", "attention.recurrent_layers")
    attention = LayerConfig(keys.rope(half_split=True))
    recurrent = LayerConfig(None, mixer=Mixer.DELTA_RULE)
    size = keys.count("ssm.state_size", most=MAX_HEAD_SIZE)
    return replace(
        qwen3(keys),
        layers=tuple(recurrent if flag else attention for flag in is_recurrent),
        attention_gate=True,
        convolution_length=keys.count("ssm.conv_kernel", most=MAX_CONVOLUTION),
        delta=DeltaShape(keys.count("ssm.group_count"), keys.count("ssm.time_step_rank"), size),
        ffn_norm_name="post_attention_norm",
    )
