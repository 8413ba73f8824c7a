"""The architectures, by their names in GGUF. Each is a function from a file's keys to a `Config`."""

from collections.abc import Callable, Mapping
from typing import Any

from qcandle.errors import FormatError
from qcandle.files.ollama import with_usual_keys
from qcandle.files.values import setting
from qcandle.models.config import Config
from qcandle.models.families import (
    cohere,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    hunyuan,
    lfm,
    llama,
    llama4,
    mamba,
    olmo,
    phi,
    qwen,
    starcoder,
    variations,
)
from qcandle.models.families.encoders import ENCODERS
from qcandle.models.keys import Keys

FAMILIES: dict[str, Callable[[Keys], Config]] = {
    "llama": llama.llama,
    "llama4": llama4.llama4,
    "mistral3": llama.mistral3,
    "smollm3": llama.smollm3,
    "seed_oss": llama.seed_oss,
    "minimax-m2": llama.minimax_m2,
    "qwen2": qwen.qwen2,
    "qwen2vl": qwen.qwen2vl,
    "qwen2moe": qwen.qwen2moe,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3,
    "qwen3vl": qwen.qwen3,
    "qwen3vlmoe": qwen.qwen3,
    "qwen3next": qwen.qwen3next,
    "qwen35": qwen.qwen35,
    "qwen35moe": qwen.qwen35,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma4.gemma4,
    "gpt-oss": gpt_oss.gpt_oss,
    "deepseek": deepseek.deepseek,
    "deepseek2": deepseek.deepseek2,
    "mistral4": deepseek.mistral4,
    "phi2": phi.phi2,
    "phi3": phi.phi3,
    "glm4": glm.glm4,
    "glm4moe": glm.glm4moe,
    "lfm2": lfm.lfm2,
    "lfm2moe": lfm.lfm2moe,
    "granite": granite.granite,
    "granitemoe": granite.granite,
    "granitehybrid": mamba.granitehybrid,
    "mamba2": mamba.mamba2,
    "nemotron_h": mamba.nemotron_h,
    "nemotron_h_moe": mamba.nemotron_h,
    "olmo2": olmo.olmo2,
    "olmoe": olmo.olmoe,
    "command-r": cohere.command_r,
    "cohere2": cohere.cohere2,
    "starcoder2": starcoder.starcoder2,
    "hunyuan-dense": hunyuan.hunyuan_dense,
    "hunyuan-moe": hunyuan.hunyuan_moe,
    "gpt2": gpt2.gpt2,
    "starcoder": gpt2.gpt2,
    "chatglm": llama.llama,
    "ernie4_5": llama.llama,
    "internlm2": llama.llama,
    "xverse": llama.llama,
    "exaone": variations.half_split_llama,
    "pangu-embedded": variations.half_split_llama,
    "qwen": variations.half_split_llama,
    "arcee": variations.arcee,
    "bailingmoe": variations.bailingmoe,
    "bailingmoe2": variations.bailingmoe2,
    "dots1": variations.bailingmoe2,
    "codeshell": variations.codeshell,
    "ernie4_5-moe": variations.ernie4_5_moe,
    "exaone4": variations.exaone4,
    "maincoder": variations.maincoder,
    "minicpm": variations.minicpm,
    "nemotron": variations.nemotron,
    "jais2": variations.nemotron,
    "orion": variations.orion,
}


def read_config(metadata: Mapping[str, Any]) -> Config:
    name = setting(metadata, "general.architecture", str)
    supported = f"qcandle runs language models of these architectures: {', '.join(FAMILIES | ENCODERS)}"
    if metadata.get("general.type") == "adapter":
        raise FormatError(f"this file is a LoRA adapter, not a model: give it as --lora; {supported}")
    if name == "clip" or metadata.get("general.type") == "mmproj":
        raise FormatError(f"this file is a vision projector, not a model; {supported}")
    if name in ENCODERS:
        return ENCODERS[name](Keys(metadata, name))
    if name not in FAMILIES:
        raise FormatError(f"the architecture {name!r} is not supported; {supported}")
    if metadata.get(f"{name}.attention.causal") is False:
        raise FormatError(f"this file's attention is not causal, which is supported only in {', '.join(ENCODERS)}")
    return FAMILIES[name](Keys(with_usual_keys(metadata), name))
