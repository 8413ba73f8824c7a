"""From transformers' RoPE settings to GGUF's keys."""

from collections.abc import Sequence
from math import log
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.settings import Settings
from qcandle.convert.weights import Weight, Weights

_KINDS = ("default", "linear", "yarn", "llama3", "dynamic")  # the last changes nothing within the context length
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_PART = "partial_rotary_factor"
UNTURNED = 1e30  # a factor that slows a pair until it stands still


def llama3_factors(rope: Settings, base: float, size: int, original_length: int) -> NDArray[np.float32]:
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


def rope_settings(config: Settings) -> Settings:
    section = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    rope = config.section(section)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise config.refusal(section, "but all layers must have the same")
    return rope


def _kind(rope: Settings, kinds: Sequence[str]) -> str:
    key = "rope_type" if rope.values.get("rope_type") else "type"
    rope.only(key, kinds)
    return str(rope.get(key, str, "default"))


def _turned(config: Settings, rope: Settings, size: int) -> int:
    """How many of a head's dimensions."""
    settings = config if rope.values.get(_PART) is None else rope
    dimensions = int(size * settings.number(_PART, 1))
    if dimensions % 2 or not 0 < dimensions <= size:
        raise settings.refusal(_PART, f"which does not give whole pairs of a head of {size}")
    return dimensions


def _plain(config: Settings, rope: Settings, dimensions: int) -> dict[str, Any]:
    config.only("rope_interleaved", [False])
    base = rope.number("rope_theta", config.number("rope_theta", 10000.0, above=1), above=1)
    return {"rope.dimension_count": dimensions, "rope.freq_base": base}


def translate_rope(
    config: Settings,
    size: int,
    rope: Settings | None = None,
    *,
    kinds: Sequence[str] = _KINDS,
    may_be_partial: bool = False,
) -> tuple[dict[str, Any], Weights]:
    """The keys, and the tensor that GGUF has in place of Llama 3's settings. `size` is a head's."""
    rope = rope or rope_settings(config)
    if not may_be_partial:  # neither transformers nor llama.cpp turns part of a head in most families
        config.only(_PART, [1])
        rope.only(_PART, [1])
    kind = _kind(rope, kinds)
    keys = _plain(config, rope, _turned(config, rope, size))

    length = config.count("max_position_embeddings")
    original_length = config.count(_ORIGINAL_LENGTH, rope.count(_ORIGINAL_LENGTH, length))
    scaling: dict[str, Any] = {}
    if kind == "linear":
        scaling = {"type": kind, "factor": rope.number("factor")}
    elif kind == "yarn":
        scaling = _yarn(rope, length, original_length)
    keys |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
    if kind == "llama3":
        factors = llama3_factors(rope, keys["rope.freq_base"], size, original_length)
        return keys, {"rope_freqs.weight": Weight.of(factors)}
    return keys, {}


def translate_long_rope(config: Settings, size: int) -> tuple[dict[str, Any], Weights]:
    """Phi-3 slows each pair by one factor in a short text, and by another in a long one."""
    rope = rope_settings(config)
    dimensions = _turned(config, rope, size)
    keys = _plain(config, rope, dimensions)
    if _kind(rope, ["default", "longrope", "su", "yarn"]) == "default":  # the other three are one
        return keys, {}
    original_length = config.count(_ORIGINAL_LENGTH, rope.count(_ORIGINAL_LENGTH, 4096, least=2), least=2)
    growth = rope.number("factor", config.count("max_position_embeddings") / original_length)
    magnitude = rope.number("attention_factor", (1 + log(max(growth, 1)) / log(original_length)) ** 0.5)
    keys |= {"rope.scaling.original_context_length": original_length, "rope.scaling.attn_factor": magnitude}
    factors = {length: rope.numbers(f"{length}_factor", dimensions // 2) for length in ("long", "short")}
    return keys, {f"rope_factors_{length}.weight": Weight.of(values) for length, values in factors.items()}


def translate_proportional_rope(rope: Settings, size: int) -> tuple[dict[str, Any], Weights]:
    """Gemma 4 pairs a whole head's dimensions, and turns only the fastest pairs."""
    factors = np.ones(size // 2)
    if _kind(rope, ["default", "proportional"]) == "proportional":
        factors *= rope.number("factor", 1.0)
        factors[int(rope.number(_PART, 1.0) * size // 2) :] = UNTURNED
    return _plain(rope, rope, size), {"rope_freqs.weight": Weight.of(factors)}
