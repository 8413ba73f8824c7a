"""From GGUF's RoPE to transformers' settings, under the older keys where those can say it, which more programs read."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.export.families import short
from qcandle.convert.export.original import Original
from qcandle.convert.families.parts import FULL, SLIDING
from qcandle.convert.rotary import UNTURNED, llama3_factors
from qcandle.convert.settings import Settings
from qcandle.errors import FormatError
from qcandle.graph.rope import RopeConfig

_FACTORS = "rope_freqs.weight"
_LLAMA3 = (8192, 1.0, 4.0)  # the published original length, and the turns in it at which the blend begins and ends


def _factors(model: Original, name: str, rope: RopeConfig) -> NDArray[np.float32]:
    return model.tensors[name].dequantize() if name in model.tensors else np.ones(rope.dimensions // 2, np.float32)


def _blends(factors: NDArray[np.float32], rope: RopeConfig) -> Iterator[tuple[int, float, float]]:
    """How much of a pair's speed is kept is a line over its turns, and two neighbours on the slope give that line."""
    if factors[-1] <= 1:  # Llama 3 slows its slowest pair
        return
    yield _LLAMA3
    length = _LLAMA3[0]  # any other would do, with the turns in proportion
    turns = length * rope.frequencies() / (2 * np.pi)
    slowed = 1 / factors.astype(np.float64)
    kept = (slowed - slowed[-1]) / (1 - slowed[-1])
    for faster, slower in pairwise(range(len(kept))):
        if kept[faster] > kept[slower]:
            span = (turns[faster] - turns[slower]) / (kept[faster] - kept[slower])
            low = turns[slower] - kept[slower] * span
            if low > 0:
                yield length, float(low), float(low + span)


def _llama3(factors: NDArray[np.float32], rope: RopeConfig) -> dict[str, Any]:
    """The file has only the factors that the settings gave. Any settings that give them again will do."""
    for length, low, high in _blends(factors, rope):
        scaling = {
            "rope_type": "llama3",
            "factor": short(factors[-1]),
            "low_freq_factor": low,
            "high_freq_factor": high,
            "original_max_position_embeddings": length,
        }
        again = llama3_factors(Settings(scaling, ""), rope.base, rope.dimensions, length)
        if np.allclose(factors, again, rtol=1e-5, atol=0):
            return scaling
    raise FormatError(f"no setting of transformers gives the values of {_FACTORS!r}")


def _scaling(model: Original, rope: RopeConfig) -> dict[str, Any]:
    if _FACTORS in model.tensors:
        return _llama3(_factors(model, _FACTORS, rope), rope)
    if rope.yarn:
        return {
            "rope_type": "yarn",
            "factor": short(rope.scale),
            "original_max_position_embeddings": rope.yarn.original_length,
            "attention_factor": rope.magnitude,
            "beta_fast": short(rope.yarn.fast),
            "beta_slow": short(rope.yarn.slow),
            "truncate": rope.yarn.whole_pairs,
        }
    return {"rope_type": "linear", "factor": short(rope.scale)} if rope.scale != 1 else {}


def _usual(model: Original, rope: RopeConfig) -> dict[str, Any]:
    return {"rope_theta": short(rope.base), "rope_scaling": _scaling(model, rope) or None}


def _turned_part(model: Original, rope: RopeConfig) -> dict[str, Any]:
    return {"partial_rotary_factor": rope.dimensions / model.config.heads.size}


def _phi3(model: Original, rope: RopeConfig) -> dict[str, Any]:
    settings = {"rope_theta": short(rope.base), "original_max_position_embeddings": model.config.original_length}
    if model.has("rope_factors_long.weight", "rope_factors_short.weight"):
        scaling: dict[str, Any] = {"type": "longrope", "attention_factor": rope.magnitude}
        for length in ("short", "long"):
            scaling[f"{length}_factor"] = list(map(short, _factors(model, f"rope_factors_{length}.weight", rope)))
        return settings | _turned_part(model, rope) | {"rope_scaling": scaling}
    return settings | _turned_part(model, rope)


def _qwen35(model: Original, rope: RopeConfig) -> dict[str, Any]:
    parameters = {"rope_type": "default", "rope_theta": short(rope.base), "mrope_interleaved": True}
    if isinstance(sections := model.key("rope.dimension_sections"), list):
        parameters["mrope_section"] = sections[:3]
    part = _turned_part(model, rope)
    return part | {"rope_parameters": parameters | part | _scaling(model, rope)}


def _gemma4(model: Original, rope: RopeConfig, local: RopeConfig) -> dict[str, Any]:
    factors = _factors(model, _FACTORS, rope)
    turned = int(np.count_nonzero(factors < UNTURNED / 2))
    full = {"rope_type": "proportional", "rope_theta": short(rope.base), "partial_rotary_factor": turned / len(factors)}
    if factors[0] != 1:
        full["factor"] = short(factors[0])
    return {"rope_parameters": {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": short(local.base)}}}


def rope_settings(model: Original) -> dict[str, Any]:
    layers = model.config.layers
    local = [layer.rope for layer in layers if layer.rope and layer.window]
    full = [layer.rope for layer in layers if layer.rope and not layer.window]
    if not (full or local):
        return {}
    rope = (full or local)[0]
    local_rope = (local or full)[0]
    match model.architecture:
        case "phi3":
            return _phi3(model, rope)
        case "qwen35" | "qwen35moe":
            return _qwen35(model, rope)
        case "gemma3" | "gemma-embedding":
            return _usual(model, rope) | {"rope_local_base_freq": short(local_rope.base)}
        case "gemma4":
            return _gemma4(model, rope, local_rope)
    return _usual(model, rope)
