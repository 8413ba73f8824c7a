"""From transformers' RoPE settings to GGUF's keys."""

from collections.abc import Sequence
from math import log
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.settings import Settings
from qcandle.convert.weights import Weight, Weights

_KINDS = ("default", "linear", "yarn", "llama3", "dynamic")  # the last changes nothing within the context length


def _llama3_factors(rope: Settings, base: float, size: int, original_length: int) -> NDArray[np.float32]:
    """Llama 3.1 slows the long wavelengths by `factor`, keeps the short ones, and blends between."""
    frequencies = base ** (-np.arange(0, size, 2) / size)
    turns = original_length * frequencies / (2 * np.pi)
    kept = np.interp(turns, (rope.number("low_freq_factor"), rope.number("high_freq_factor")), (0, 1))
    return np.asarray(1 / ((1 - kept) / rope.number("factor") + kept), np.float32)


def _yarn(rope: Settings, length: int, original_length: int) -> dict[str, Any]:
    factor = rope.number("factor", length / original_length)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * log(max(factor, 1))

    wanted = magnitude(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        wanted = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    return {
        "type": "yarn",
        "factor": factor,
        "original_context_length": original_length,
        "attn_factor": rope.number("attention_factor", wanted) / magnitude(1),  # GGUF's multiplies the usual one
        "yarn_beta_fast": rope.number("beta_fast", 32.0),
        "yarn_beta_slow": rope.number("beta_slow", 1.0),
        "yarn_truncate": rope.get("truncate", bool, True),
    }


def translate_rope(config: Settings, size: int, *, kinds: Sequence[str] = _KINDS) -> tuple[dict[str, Any], Weights]:
    """The keys, and the tensor that GGUF has in place of Llama 3's settings. `size` is a head's."""
    section = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    rope = config.section(section)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise config.refusal(section, "but all layers must have the same")
    for settings in (config, rope):  # neither transformers nor llama.cpp turns part of a head in these families
        settings.only("partial_rotary_factor", [1])
    config.only("rope_interleaved", [False])
    kind_key = "rope_type" if rope.values.get("rope_type") else "type"
    rope.only(kind_key, kinds)
    kind = rope.get(kind_key, str, "default")

    base = rope.number("rope_theta", config.number("rope_theta", 10000.0, above=1), above=1)
    length = config.count("max_position_embeddings")
    original_key = "original_max_position_embeddings"
    original_length = config.count(original_key, rope.count(original_key, length))
    scaling: dict[str, Any] = {}
    if kind == "linear":
        scaling = {"type": kind, "factor": rope.number("factor")}
    elif kind == "yarn":
        scaling = _yarn(rope, length, original_length)
    keys = {"rope.dimension_count": size, "rope.freq_base": base}
    keys |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
    if kind == "llama3":
        return keys, {"rope_freqs.weight": Weight.of(_llama3_factors(rope, base, size, original_length))}
    return keys, {}
