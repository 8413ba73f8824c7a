"""A decoder's dimensions, from a file's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any

from qcandle.errors import FormatError
from qcandle.files.values import REQUIRED, setting
from qcandle.nn.cache import Heads

ARCHITECTURES = ("llama",)
MAX_HEAD_SIZE = 1024


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    feed_forward: int
    heads: Heads
    context_length: int
    norm_epsilon: float
    rope_dimensions: int
    rope_base: float
    rope_scale: float  # positions are divided by it


def _architecture(metadata: Mapping[str, Any]) -> str:
    name: str = setting(metadata, "general.architecture", str)
    supported = f"qcandle runs language models of these architectures: {', '.join(ARCHITECTURES)}"
    if metadata.get("general.type") == "adapter":
        raise FormatError(f"this file is a LoRA adapter, not a model; {supported}")
    if name == "clip" or metadata.get("general.type") == "mmproj":
        raise FormatError(f"this file is a vision projector, not a model; {supported}")
    if name not in ARCHITECTURES:
        raise FormatError(f"the architecture {name!r} is not supported; {supported}")
    return name


def read_config(metadata: Mapping[str, Any]) -> Config:
    prefix = _architecture(metadata)

    def positive(key: str, kind: type, default: Any = REQUIRED) -> Any:
        value = setting(metadata, f"{prefix}.{key}", kind, default)
        if not (value > 0 and isfinite(value)):
            raise FormatError(f"{prefix}.{key} must be positive, not {value}")
        return value

    width, query_heads = positive("embedding_length", int), positive("attention.head_count", int)
    size = positive("attention.key_length", int, width // query_heads)
    heads = Heads(query_heads, positive("attention.head_count_kv", int, query_heads), size)
    rotated = positive("rope.dimension_count", int, size)
    if heads.query % heads.key_value:
        raise FormatError(f"{heads.query} query heads cannot share {heads.key_value} key-value heads evenly")
    if size % 2 or size > MAX_HEAD_SIZE or positive("attention.value_length", int, size) != size:
        raise FormatError(f"keys and values must have one even size, of at most {MAX_HEAD_SIZE}")
    if rotated % 2 or rotated > size:
        raise FormatError(f"cannot rotate {rotated} dimensions of a head of {size}")
    if setting(metadata, f"{prefix}.expert_count", int, 0):
        raise FormatError("mixtures of experts are not supported")
    scaling = setting(metadata, f"{prefix}.rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear"):
        raise FormatError(f"RoPE scaling of type {scaling!r} is not supported")
    factor = setting(metadata, f"{prefix}.rope.scale_linear", float, 0.0)
    factor = setting(metadata, f"{prefix}.rope.scaling.factor", float, factor)
    return Config(
        layers=positive("block_count", int),
        width=width,
        feed_forward=positive("feed_forward_length", int),
        heads=heads,
        context_length=positive("context_length", int),
        norm_epsilon=positive("attention.layer_norm_rms_epsilon", float),
        rope_dimensions=rotated,
        rope_base=positive("rope.freq_base", float, 10000.0),
        rope_scale=factor if factor > 0 and scaling == "linear" else 1.0,
    )
