"""Qwen 2 and 3, and Qwen 3 with experts."""

from qcandle.convert.families import experts, parts
from qcandle.convert.families.llama import plain
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation


def _qwen(architecture: str, config: Settings, first_sliding: int) -> Translation:
    """The configs state a window that they do not use, unless a flag says so."""
    config = config.with_defaults(max_position_embeddings=32768)
    translation = plain(architecture, config)
    if config.get("use_sliding_window", bool, False):
        return translation.extended(parts.windows(config, first=first_sliding))
    return translation


def qwen2(config: Settings) -> Translation:
    return _qwen("qwen2", config, config.count("max_window_layers", 28, least=0))


def qwen3(config: Settings) -> Translation:
    translation = _qwen("qwen3", config, config.count("max_window_layers", 28, least=0))
    return translation.extended(edits=[parts.no_denied_biases(config)])


def with_experts(translation: Translation, config: Settings) -> Translation:
    config.only("norm_topk_prob", [True])
    config.only("decoder_sparse_step", [1])
    config.only("mlp_only_layers", [[]])
    keys = experts.counts(config, "num_local_experts" if "num_local_experts" in config.values else "num_experts")
    keys["expert_feed_forward_length"] = config.count("moe_intermediate_size")
    names = experts.names("mlp.experts") | {"mlp.gate": "ffn_gate_inp"}
    return translation.extended(keys, names, [experts.stack(keys["expert_count"]), experts.split_gates("_exps")])


def qwen3_moe(config: Settings) -> Translation:
    config = config.with_defaults(norm_topk_prob=False)
    return with_experts(_qwen("qwen3moe", config, first_sliding=0), config).extended(
        edits=[parts.no_denied_biases(config)]
    )
