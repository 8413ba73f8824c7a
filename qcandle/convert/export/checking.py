"""Whether a config.json says all that a GGUF file does. Converted again, it must describe the same network."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from math import isclose
from typing import Any

from qcandle.convert.export.original import Original
from qcandle.convert.translation import Translation
from qcandle.errors import FormatError
from qcandle.models.config import Config
from qcandle.models.families import read_config

_NOT_IN_THE_LAYERS = ("network", "predicts_tokens", "draft_layers")
_ONLY_IF_USED = ("original_length", "scan", "convolution_length")  # and copied as they are where they are used
_HARMLESS_EPSILON = 1e-4


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[str]:
    if is_dataclass(ours) and type(ours) is type(theirs):
        for field in fields(ours):
            if field.name not in _NOT_IN_THE_LAYERS + _ONLY_IF_USED:
                inner = f"{name}.{field.name}".removeprefix(".")
                yield from _differences(inner, getattr(ours, field.name), getattr(theirs, field.name))
    elif isinstance(ours, tuple) and isinstance(theirs, tuple):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(f"{name}[{index}]", *pair)
    elif isinstance(ours, float) and isinstance(theirs, float):
        if not isclose(ours, theirs, rel_tol=1e-6):
            yield f"{name} of {ours:g}"
    elif ours != theirs:
        yield f"{name} of {ours}"


def _without_idle_windows(config: Config) -> Config:
    """One that is as long as the context hides nothing."""
    layers = (
        replace(layer, window=None) if layer.window and layer.window >= config.context_length else layer
        for layer in config.layers
    )
    return replace(config, layers=tuple(layers))


def _check_widths(model: Original, translation: Translation) -> None:
    """A network takes these from its tensors, so each layer may have its own."""
    keys = translation.keys
    usual = keys["feed_forward_length"]
    widths = {
        "ffn_down": usual,
        "ffn_down_exps": keys.get("expert_feed_forward_length", usual),
        "ffn_down_shexp": keys.get("expert_shared_feed_forward_length"),
    }
    for matrix, width in widths.items():
        found = [model.columns(matrix, layer) for layer in range(len(model.config.layers))]
        if any(found) and found != (width if isinstance(width, list) else [width] * len(found)):
            raise FormatError(f"transformers cannot express the widths of this model's {matrix}: {sorted(set(found))}")


def check_expressed(model: Original, translation: Translation) -> None:
    ours = _without_idle_windows(model.config)
    theirs = _without_idle_windows(read_config(translation.metadata()))
    if difference := next(_differences("", ours, theirs), None):
        raise FormatError(f"no checkpoint that qcandle writes for {model.architecture} can have its {difference}")
    if ours.delta and ours.norm_epsilon > _HARMLESS_EPSILON:
        raise FormatError(f"the delta rule's epsilon is {ours.norm_epsilon:g}, and in transformers it is always 1e-06")
    _check_widths(model, translation)
