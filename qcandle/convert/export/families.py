"""Each architecture's config.json, but for its RoPE. That is enough to name and arrange the tensors."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from qcandle.convert.export.original import Original
from qcandle.convert.families import parts, translate
from qcandle.convert.families.gpt2 import USUAL_SCALING
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation
from qcandle.errors import FormatError
from qcandle.models.config import Mixer

_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output")
_FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")
_BERTS_NORMS = ("token_embd_norm", "attn_output_norm", "layer_output_norm")


class Description(NamedTuple):
    stem: str  # of the names of transformers' classes
    settings: dict[str, Any]
    biased: tuple[str, ...] = ()  # the modules that have a bias there, by GGUF's names

    def translation(self) -> Translation:
        return translate(Settings(self.settings, ""))


def short(value: float) -> float:
    """With the digits that a float32 has, so 1e-05 and not 9.999999747378752e-06."""
    return float(f"{value:.7g}")


def _sizes(model: Original, model_type: str) -> dict[str, Any]:
    config = model.config
    return {
        "model_type": model_type,
        "num_hidden_layers": len(config.layers),
        "hidden_size": config.width,
        "intermediate_size": model.columns("ffn_down") or model.columns("ffn_down_exps"),
        "num_attention_heads": config.heads.query,
        "max_position_embeddings": config.context_length,
    }


def _like_llama(model: Original, model_type: str) -> dict[str, Any]:
    config = model.config
    heads = {"num_key_value_heads": config.heads.key_value, "head_dim": config.heads.size}
    return _sizes(model, model_type) | heads | {"rms_norm_eps": short(config.norm_epsilon)}


def _with_biases(description: Description, model: Original, *keys: str) -> Description:
    """For the keys that turn on the biases of a whole part of each layer."""
    settings = dict(description.settings)
    biased = description.biased
    for key in keys:
        modules = _ATTENTION if key == "attention_bias" else _FEED_FORWARD
        settings[key] = model.has(*(f".{module}.bias" for module in modules))
        if settings[key]:
            biased += modules
    return Description(description.stem, settings, biased)


def _window(model: Original) -> int | None:
    return next((layer.window for layer in model.config.layers if layer.window), None)


def _sliding_layers(model: Original) -> list[str]:
    return [parts.SLIDING if layer.window else parts.FULL for layer in model.config.layers]


def _recurrent_layers(model: Original) -> list[str]:
    return [parts.FULL if layer.mixer is Mixer.ATTENTION else parts.RECURRENT for layer in model.config.layers]


def llama(model: Original) -> Description:
    if not _window(model):
        return _with_biases(Description("Llama", _like_llama(model, "llama")), model, "attention_bias", "mlp_bias")
    settings = _like_llama(model, "mistral") | {"sliding_window": _window(model)}
    if parts.FULL in _sliding_layers(model):
        return Description("Ministral", settings | {"layer_types": _sliding_layers(model)})
    return Description("Mistral", settings)


def _qwen(model: Original, model_type: str) -> dict[str, Any]:
    window = _window(model)
    return _like_llama(model, model_type) | {"use_sliding_window": bool(window), "sliding_window": window}


def qwen2(model: Original) -> Description:
    settings = _qwen(model, "qwen2") | {"layer_types": _sliding_layers(model)}
    return Description("Qwen2", settings, ("attn_q", "attn_k", "attn_v"))


def qwen3(model: Original) -> Description:
    settings = _qwen(model, "qwen3") | {"layer_types": _sliding_layers(model)}
    return _with_biases(Description("Qwen3", settings), model, "attention_bias")


def _qwens_experts(model: Original) -> dict[str, Any]:
    return {
        "num_experts": model.config.experts,
        "num_experts_per_tok": model.config.experts_used,
        "moe_intermediate_size": model.columns("ffn_down_exps"),
        "norm_topk_prob": True,
    }


def qwen3_moe(model: Original) -> Description:
    settings = _qwen(model, "qwen3_moe") | _qwens_experts(model)
    return _with_biases(Description("Qwen3Moe", settings), model, "attention_bias")


def qwen35(model: Original) -> Description:
    settings = _like_llama(model, "qwen3_5_text") | {
        "layer_types": _recurrent_layers(model),
        "linear_conv_kernel_dim": model.config.convolution_length,
        "linear_num_key_heads": model.key("ssm.group_count"),
        "linear_num_value_heads": model.key("ssm.time_step_rank"),
        "linear_key_head_dim": model.key("ssm.state_size"),
        "linear_value_head_dim": model.key("ssm.state_size"),
        "partial_rotary_factor": 1.0,
    }
    return Description("Qwen3_5", settings)


def qwen35_moe(model: Original) -> Description:
    shared = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": model.columns("ffn_down_shexp")}
    return Description("Qwen3_5Moe", qwen35(model).settings | _qwens_experts(model) | shared)


def _gemma(model: Original, model_type: str) -> dict[str, Any]:
    config = model.config
    return _like_llama(model, model_type) | {
        "layer_types": _sliding_layers(model),
        "sliding_window": model.key("attention.sliding_window") or config.context_length,
        "final_logit_softcapping": short(config.logit_cap) if config.logit_cap else None,
    }


def gemma3(model: Original) -> Description:
    settings = _gemma(model, "gemma3_text") | {
        "query_pre_attn_scalar": round(model.config.query_scale**-2),
        "use_bidirectional_attention": not model.config.causal,
    }
    return Description("Gemma3", settings)


def gemma4(model: Original) -> Description:
    config = model.config
    local = next((layer.heads for layer in config.layers if layer.window and layer.heads), config.heads)
    with_cache = [index for index, layer in enumerate(config.layers) if layer.memory_of is None]
    without_values = [
        index for index in with_cache if not (model.columns("attn_v", index) or model.columns("attn_qkv", index))
    ]
    settings = _gemma(model, "gemma4_text") | {
        "head_dim": local.size,
        "num_key_value_heads": local.key_value,
        "global_head_dim": config.heads.size,
        "num_global_key_value_heads": config.heads.key_value,
        "attention_k_eq_v": bool(without_values),
        "num_kv_shared_layers": len(config.layers) - len(with_cache),
        "use_double_wide_mlp": model.columns("ffn_down", len(config.layers) - 1) != model.columns("ffn_down"),
        "hidden_size_per_layer_input": model.columns("proj"),
        "vocab_size_per_layer_input": len(model.tensors.get("per_layer_token_embd.weight", ())),
        "enable_moe_block": bool(config.experts),
    }
    if config.heads.key_value != local.key_value and not without_values:  # only the newer key can say that
        own = {"head_dim": config.heads.size, "num_key_value_heads": config.heads.key_value}
        settings["per_layer_config"] = {str(n): own for n, layer in enumerate(config.layers) if not layer.window}
    if config.experts:
        settings["num_experts"] = config.experts
        settings["top_k_experts"] = config.experts_used
        settings["moe_intermediate_size"] = model.columns("ffn_down_exps")
    return Description("Gemma4", settings)


def phi3(model: Original) -> Description:
    return Description("Phi3", _like_llama(model, "phi3") | {"sliding_window": _window(model)})


def _state_space(model: Original) -> dict[str, Any]:
    width = model.key("ssm.inner_size")
    if width % model.config.width:
        raise FormatError(f"transformers needs a state space whose width, {width}, is a multiple of the model's")
    return {
        "mamba_expand": width // model.config.width,
        "mamba_n_heads": model.key("ssm.time_step_rank"),
        "mamba_n_groups": model.key("ssm.group_count"),
        "mamba_d_state": model.key("ssm.state_size"),
        "mamba_d_conv": model.config.convolution_length,
    }


def _granite4(model: Original, settings: dict[str, Any]) -> Description:
    config = model.config
    settings = settings | {
        "model_type": "granitemoehybrid",
        "layer_types": _recurrent_layers(model),
        "position_embedding_type": "rope" if any(layer.rope for layer in config.layers) else "nope",
        "num_local_experts": config.experts,
        "shared_intermediate_size": model.columns("ffn_down_shexp" if config.experts else "ffn_down"),
    }
    if config.scan:
        settings |= _state_space(model)
    else:
        settings["mamba_n_heads"] = 1  # which must divide the width, though no layer has any
    return _with_biases(Description("GraniteMoeHybrid", settings, ("ssm_conv1d",)), model, "attention_bias")


def granite(model: Original) -> Description:
    """The oldest of transformers' four kinds that can express the model."""
    config = model.config
    settings = _like_llama(model, "granite") | {
        "embedding_multiplier": short(config.embedding_scale),
        "attention_multiplier": short(config.query_scale),
        "residual_multiplier": short(config.branch_scale),
        "logits_scaling": short(1 / config.logit_scale),
    }
    if config.experts:
        settings["num_local_experts"] = config.experts
        settings["num_experts_per_tok"] = config.experts_used
    if not all(layer.rope for layer in config.layers):
        return _granite4(model, settings)
    if not config.experts:
        return _with_biases(Description("Granite", settings), model, "attention_bias", "mlp_bias")
    if shared := model.columns("ffn_down_shexp"):
        settings |= {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
        return _with_biases(Description("GraniteMoeShared", settings), model, "attention_bias")
    return _with_biases(Description("GraniteMoe", settings | {"model_type": "granitemoe"}), model, "attention_bias")


def gpt2(model: Original) -> Description:
    config = model.config
    settings = {
        "model_type": "gpt2",
        "n_layer": len(config.layers),
        "n_embd": config.width,
        "n_inner": model.columns("ffn_down"),
        "n_head": config.heads.query,
        "n_positions": config.context_length,
        "layer_norm_epsilon": short(config.norm_epsilon),
    }
    settings |= {key: model.key(f"folded.{key}", usual) for key, usual in USUAL_SCALING.items()}
    return Description("GPT2", settings, (*_ATTENTION, *_FEED_FORWARD, "attn_norm", "ffn_norm", "output_norm"))


def _encoder(model: Original, model_type: str) -> dict[str, Any]:
    types = len(model.tensors.get("token_types.weight", ())) or 1
    return _sizes(model, model_type) | {"layer_norm_eps": short(model.config.norm_epsilon), "type_vocab_size": types}


def bert(model: Original) -> Description:
    """RoBERTa too. Without the positions before its first, as GGUF has it, it is a BERT."""
    activation = "gelu_pytorch_tanh" if model.config.activation == "gelu" else "gelu"
    settings = _encoder(model, "bert") | {"hidden_act": activation}
    if (head := model.tensors.get("cls.output.weight")) is not None:
        labels = model.key("classifier.output_labels")
        if not isinstance(labels, list) or len(labels) != len(head):
            labels = [f"LABEL_{index}" for index in range(len(head))]
        settings["architectures"] = ["BertForSequenceClassification"]
        settings["id2label"] = {str(index): str(label) for index, label in enumerate(labels)}
    return Description("Bert", settings, (*_ATTENTION, *_FEED_FORWARD, *_BERTS_NORMS, "cls", "cls.output"))


def nomic_bert(model: Original) -> Description:
    return Description("NomicBert", _encoder(model, "nomic_bert") | {"head_dim": model.config.heads.size}, _BERTS_NORMS)


FAMILIES: dict[str, Callable[[Original], Description]] = {
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3_moe,
    "qwen35": qwen35,
    "qwen35moe": qwen35_moe,
    "gemma3": gemma3,
    "gemma-embedding": gemma3,
    "gemma4": gemma4,
    "phi3": phi3,
    "granite": granite,
    "granitemoe": granite,
    "granitehybrid": granite,
    "gpt2": gpt2,
    "bert": bert,
    "nomic-bert": nomic_bert,
}


def describe(model: Original) -> Description:
    if model.architecture not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise FormatError(f"transformers' layout is not known for {model.architecture!r}, but only for {known}")
    stem, settings, biased = FAMILIES[model.architecture](model)
    # A file's numbers remember their types, which JSON has no use for.
    return Description(stem, json.loads(json.dumps(settings)), biased)
