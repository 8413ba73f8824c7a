"""From transformers' config.json to GGUF's keys."""

from typing import Any

from qcandle.convert.rotary import Tensors, translate_rope
from qcandle.convert.settings import Settings
from qcandle.errors import FormatError
from qcandle.models.keys import MAX_HEAD_SIZE, MAX_LAYERS

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}
_DEFAULT_LENGTHS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}
_DEFAULT_WINDOW = 4096
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_LAYER_TYPES = ("full_attention", "sliding_attention")
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


def _gpt2(config: Settings) -> dict[str, Any]:
    config.only("activation_function", _TANH_GELUS)
    config.only("add_cross_attention", [False])
    width = config.count("n_embd")
    heads = config.count("n_head")
    if width % heads:
        raise config.refusal("n_head", f"which does not divide n_embd, {width}")
    return {
        "block_count": config.count("n_layer", most=MAX_LAYERS),
        "context_length": config.count("n_positions"),
        "embedding_length": width,
        "feed_forward_length": config.count("n_inner", 4 * width),
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
    }


def gpt2_query_factor(config: Settings, layer: int) -> float:
    """GGUF has no key for GPT-2's other ways to scale attention, so they go into the queries' weights."""
    factor = 1.0
    if not config.get("scale_attn_weights", bool, True):
        factor = (config.count("n_embd") // config.count("n_head")) ** 0.5
    return factor / (layer + 1) if config.get("scale_attn_by_inverse_layer_idx", bool, False) else factor


def _windows(config: Settings, layers: int, length: int) -> dict[str, Any]:
    """Qwen's configs state a window that they do not use, unless a flag says so."""
    is_mistral = config.values["model_type"] == "mistral"
    is_qwen = config.values["model_type"] in ("qwen2", "qwen3")
    if not (is_mistral or (is_qwen and config.get("use_sliding_window", bool, False))):
        return {}
    window = config.count("sliding_window", None) if "sliding_window" in config.values else _DEFAULT_WINDOW
    first = 0 if is_mistral else config.count("max_window_layers", 28, least=0)
    kinds = config.get("layer_types", list, [_LAYER_TYPES[layer >= first] for layer in range(layers)])
    if len(kinds) != layers or not all(kind in _LAYER_TYPES for kind in kinds):
        raise config.refusal("layer_types", f"but must be {' or '.join(_LAYER_TYPES)} for each of {layers} layers")
    pattern = [kind == "sliding_attention" for kind in kinds]
    if window is None or window >= length or not any(pattern):
        return {}
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}


def _llama_like(config: Settings) -> tuple[dict[str, Any], Tensors]:
    config.only("hidden_act", ("silu", "swish"))
    heads = config.count("num_attention_heads")
    key_value_heads = config.count("num_key_value_heads", heads)
    if heads % key_value_heads:
        raise config.refusal("num_key_value_heads", f"which does not divide num_attention_heads, {heads}")
    width = config.count("hidden_size")
    size = config.count("head_dim", width // heads)
    if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
        key = "head_dim" if config.values.get("head_dim") else "num_attention_heads"
        raise config.refusal(key, f"but a head's size must be even, and from 2 to {MAX_HEAD_SIZE}")
    layers = config.count("num_hidden_layers", most=MAX_LAYERS)
    length = config.count("max_position_embeddings", _DEFAULT_LENGTHS[config.values["model_type"]])
    keys = {
        "block_count": layers,
        "context_length": length,
        "embedding_length": width,
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
    }
    rope, tensors = translate_rope(config, size, length)
    return keys | rope | _windows(config, layers, length), tensors


def translate(config: Settings) -> tuple[dict[str, Any], Tensors]:
    """The metadata, and the tensors that GGUF has in place of settings."""
    model_type = config.get("model_type", str)
    if model_type not in _ARCHITECTURES:
        supported = ", ".join(_ARCHITECTURES)
        raise FormatError(f"the architecture {model_type!r} is not supported in safetensors; these are: {supported}")
    if config.values.get("quantization_config"):
        raise config.refusal("quantization_config", "but only unquantized checkpoints can be converted")
    config.only("is_causal", [True])
    config.only("use_bidirectional_attention", [False])
    architecture = _ARCHITECTURES[model_type]
    keys, tensors = (_gpt2(config), {}) if architecture == "gpt2" else _llama_like(config)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture} | metadata, tensors


def sampling_defaults(generation: Settings) -> dict[str, Any]:
    given = {ours: generation.number(theirs, None, above=-1) for theirs, ours in _SAMPLING.items()}
    given["top_k"] = generation.count("top_k", None, least=-1)
    return {f"general.sampling.{key}": value for key, value in given.items() if value is not None}
