"""The architectures, by their `model_type` in transformers. Each is a function from a config to a `Translation`."""

from collections.abc import Callable

from qcandle.convert.families import bert, gemma, gemma4, gpt2, granite, llama, phi, qwen, qwen35
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation
from qcandle.errors import FormatError

FAMILIES: dict[str, Callable[[Settings], Translation]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5_text": qwen35.qwen35,
    "qwen3_5_moe_text": qwen35.qwen35_moe,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "phi3": phi.phi3,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoeshared": granite.granite_moe,
    "granitemoehybrid": granite.granite4,
    "gpt2": gpt2.gpt2,
    "bert": bert.bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "nomic_bert": bert.nomic_bert,
}
# Models of images or sound as well, each around one of the above.
_WRAPPERS = {name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")}
_OF_THE_WHOLE = ("tie_word_embeddings", "eos_token_id", "bos_token_id", "pad_token_id", "quantization_config")


def text_config(config: Settings) -> Settings:
    """The settings of the part that reads and writes text."""
    model_type = config.get("model_type", str)
    if model_type not in _WRAPPERS:
        return config
    text = config.section("text_config")
    text.only("model_type", [_WRAPPERS[model_type]])
    outer = {key: config.values[key] for key in _OF_THE_WHOLE if config.values.get(key) is not None}
    return Settings(text.values | outer | {"model_type": _WRAPPERS[model_type]}, text.place)


def translate(config: Settings) -> Translation:
    config = text_config(config)
    model_type = config.get("model_type", str)
    if model_type not in FAMILIES:
        supported = ", ".join(name.removesuffix("_text") for name in FAMILIES)
        raise FormatError(f"the architecture {model_type!r} is not supported in safetensors; these are: {supported}")
    if config.values.get("quantization_config"):
        raise config.refusal("quantization_config", "but only unquantized checkpoints can be converted")
    translation = FAMILIES[model_type](config)
    if translation.is_causal:
        config.only("is_causal", [True])
        config.only("use_bidirectional_attention", [False, "vision"])
    return translation
