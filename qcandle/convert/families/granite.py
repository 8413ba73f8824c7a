"""Granite: a Llama, with experts or without, and four constant factors."""

from qcandle.convert.families import experts
from qcandle.convert.families.llama import llama
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation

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
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
}


def granite(config: Settings) -> Translation:
    factors = {ours: config.number(theirs, 1.0) for ours, theirs in _FACTORS.items()}
    return llama(config).extended(factors, architecture="granite")


def granite_moe(config: Settings) -> Translation:
    """It may have a shared expert too."""
    keys = experts.counts(config, "num_local_experts")
    if shared := config.count("shared_intermediate_size", 0, least=0):
        keys["expert_shared_feed_forward_length"] = shared
    edits = [experts.stack(keys["expert_count"]), experts.split_gates]
    return granite(config).extended(keys, _EXPERTS, edits, architecture="granitemoe")
