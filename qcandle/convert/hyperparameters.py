"""From transformers' config.json to GGUF's keys."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import FormatError

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def _gpt2(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "block_count": config["n_layer"],
        "context_length": config["n_positions"],
        "embedding_length": config["n_embd"],
        "feed_forward_length": config.get("n_inner") or 4 * config["n_embd"],
        "attention.head_count": config["n_head"],
        "attention.layer_norm_epsilon": config["layer_norm_epsilon"],
    }


def _llama3_factors(rope: dict[str, Any], size: int) -> NDArray[np.float32]:
    """Llama 3.1 slows the long wavelengths by `factor`, keeps the short ones, and blends between."""
    frequencies = rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), np.float32)


def _llama_like(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, NDArray[np.float32]]]:
    if config.get("hidden_act", "silu") != "silu":
        raise FormatError(f"the activation {config['hidden_act']!r} is not supported")
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config.get("max_position_embeddings", 2048),
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": config.get("num_key_value_heads") or heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
        "rope.dimension_count": size,
        "rope.freq_base": rope["rope_theta"],
    }
    scaling = rope.get("rope_type") or rope.get("type", "default")
    if scaling in ("linear", "yarn"):
        original = rope.get("original_max_position_embeddings", keys["context_length"])
        keys |= {"rope.scaling.type": scaling, "rope.scaling.factor": rope["factor"]}
        keys |= {"rope.scaling.original_context_length": original}
    elif scaling not in ("default", "llama3"):
        raise FormatError(f"RoPE scaling of type {scaling!r} cannot be converted")
    return keys, {"rope_freqs.weight": _llama3_factors(rope, size)} if scaling == "llama3" else {}


def architecture_of(config: dict[str, Any]) -> str:
    architecture = _ARCHITECTURES.get(config.get("model_type", ""))
    if architecture is None:
        supported = ", ".join(_ARCHITECTURES)
        raise FormatError(
            f"the architecture {config.get('model_type')!r} is not supported in safetensors; these are: {supported}"
        )
    return architecture


def translate(
    config: dict[str, Any], generation: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, NDArray[np.float32]]]:
    """The metadata, and the tensors that GGUF has in place of settings."""
    architecture = architecture_of(config)
    keys, tensors = (_gpt2(config), {}) if architecture == "gpt2" else _llama_like(config)
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}
    sampling = {ours: generation[theirs] for theirs, ours in _SAMPLING.items() if generation.get(theirs) is not None}
    return metadata | {f"general.sampling.{key}": value for key, value in sampling.items()}, tensors
