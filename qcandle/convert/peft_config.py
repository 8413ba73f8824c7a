"""PEFT's adapter_config.json: how strong each update is, and the settings that would make it more than plain LoRA."""

import re
from math import inf

from qcandle.convert.settings import Settings
from qcandle.errors import FormatError

_REFUSED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "routing among adapters",
    "kasa_config": "KaSA",
    "lora_bias": "a bias in the update",
    "layer_replication": "repeating layers",
    "trainable_token_indices": "replacing tokens' embeddings",
    "target_parameters": "adapting experts or other bare parameters",
}
_READ = ("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights")
_LABELS = ("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision")
_TOLD_BY_THE_TENSORS = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "bias"),
    *("ensure_weight_tying", "target_modules_to_tie", "modules_to_save"),
)
_FOR_TRAINING = (
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_config", "megatron_core", "merge_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    *("velora_config", "monteclora_config"),
)
_KNOWN = (*_READ, *_LABELS, *_TOLD_BY_THE_TENSORS, *_FOR_TRAINING)
_UNSLOTHS = "unsloth_"  # begins its notes on how it trained
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def _unsupported(config: Settings, key: str, feature: str) -> FormatError:
    return config.refusal(key, f"but {feature} is not supported; merge the adapter with PEFT instead")


def check_plain(config: Settings) -> None:
    if config.get("peft_type", str, "LORA").upper() != "LORA":
        raise config.refusal("peft_type", "but only LORA is supported")
    if str(config.values.get("init_lora_weights") or False).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise config.refusal(
            "init_lora_weights", "which changes the base model's weights; have PEFT convert the adapter to plain LoRA"
        )
    for key, value in config.values.items():
        is_variant = key.endswith("_config") and value == {}  # which turns it on, with its defaults
        if not (value or is_variant):
            continue
        if key in _REFUSED:
            raise _unsupported(config, key, _REFUSED[key])
        if key not in _KNOWN and not key.startswith(_UNSLOTHS):
            raise config.refusal(key, "a setting that qcandle does not know; remove it if it changes no result")


def check_not_trained_whole(config: Settings, key: str) -> None:
    """For a tensor that is no factor. `modules_to_save` alone tells nothing, as it may name what the model lacks."""
    if any(f"{name}." in key for name in config.get("modules_to_save", list, [])):
        raise _unsupported(config, "modules_to_save", "replacing whole modules")


def _setting_of(module: str, config: Settings, key: str, patterns_key: str) -> tuple[Settings, str]:
    """Where a module's value is: under the first pattern that matches whole parts at the end of its name."""
    patterns = config.section(patterns_key)
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return patterns, pattern
        except re.error as error:
            raise patterns.refusal(pattern, f"but its key is no regular expression: {error}") from None
    return config.with_defaults(r=8, lora_alpha=8), key


def strength(config: Settings, module: str, rank: int) -> float:
    """What the product of a module's factors is multiplied by."""
    ranks, key = _setting_of(module, config, "r", "rank_pattern")
    if ranks.count(key) != rank:
        raise ranks.refusal(key, f"but the factors of {module!r} have the rank {rank}")
    alphas, key = _setting_of(module, config, "lora_alpha", "alpha_pattern")
    alpha = alphas.number(key, above=-inf)
    return alpha / rank**0.5 if config.get("use_rslora", bool, False) else alpha / rank
