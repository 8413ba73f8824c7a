"""The architectures, by their `model_type` in transformers. Each is a function from a config to a `Translation`."""

from collections.abc import Callable

from qcandle.convert.families import bert, gpt2, llama, qwen
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation
from qcandle.errors import FormatError

FAMILIES: dict[str, Callable[[Settings], Translation]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "gpt2": gpt2.gpt2,
    "bert": bert.bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "nomic_bert": bert.nomic_bert,
}


def translate(config: Settings) -> Translation:
    model_type = config.get("model_type", str)
    if model_type not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise FormatError(f"the architecture {model_type!r} is not supported in safetensors; these are: {supported}")
    if config.values.get("quantization_config"):
        raise config.refusal("quantization_config", "but only unquantized checkpoints can be converted")
    translation = FAMILIES[model_type](config)
    if translation.is_causal:
        config.only("is_causal", [True])
        config.only("use_bidirectional_attention", [False])
    return translation
