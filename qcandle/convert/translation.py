"""What a family says of its checkpoints: GGUF's keys, the tensors' names, and the edits that the tensors need.

Names and edits work both ways, so a family's tensors are described once.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.layout import CONFIG
from qcandle.convert.weights import Weight, Weights
from qcandle.errors import FormatError

_WRAPPERS = re.compile(r"^((model|language_model|transformer|bert|roberta|nomic_bert)\.)+")
_OTHER_SENSES = re.compile(r"(visual|vision_\w+|audio_tower|embed_(vision|audio)|multi_modal_projector)\.")
_LAYER = re.compile(r"(?:layers|h|encoder\.layers?)\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(.*experts\.)(\d+)(\..+)")
_SUFFIXES = {"weight": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}
_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
_HEADS = ("lm_head.", "classifier.", "score.")  # which lie beside the model, not in it


def unchanged(weights: Weights) -> Weights:
    return weights


class Edit(NamedTuple):
    apply: Callable[[Weights], Weights]  # on the way to GGUF
    undo: Callable[[Weights], Weights] = unchanged


class Pooling(Enum):
    MEAN, CLS, LAST, RANK = range(1, 5)


@dataclass(frozen=True)
class Translation:
    architecture: str
    keys: dict[str, Any]  # without the architecture's prefix
    names: Mapping[str, str]  # without wrappers or a layer's prefix; a module's serves for its weight and bias
    edits: Sequence[Edit] = ()  # in order, on GGUF's names
    unused: str = r"rotary_emb\.inv_freq"  # a pattern in the names of tensors that are left out
    is_tied: bool = False  # where the config does not say
    other_keys: Mapping[str, Any] = field(default_factory=dict)  # by their whole names
    root: str = "model."  # this and the next begin the names in a checkpoint that is written
    layers: str = "layers"

    def extended(
        self,
        keys: Mapping[str, Any] | None = None,
        names: Mapping[str, str] | None = None,
        edits: Sequence[Edit] = (),
        **changes: Any,
    ) -> "Translation":
        """With more keys, names and edits, and with other fields replaced."""
        keys = {**self.keys, **(keys or {})}
        names = {**self.names, **(names or {})}
        return replace(self, keys=keys, names=names, edits=[*self.edits, *edits], **changes)

    @property
    def is_causal(self) -> bool:
        return bool(self.keys.get("attention.causal", True))

    def metadata(self) -> dict[str, Any]:
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        return {"general.architecture": self.architecture, **own, **self.other_keys}

    def leaves_out(self, key: str) -> bool:
        return bool(re.search(self.unused, key) or _OTHER_SENSES.match(_WRAPPERS.sub("", key)))

    def weights(self, stored: Weights) -> Weights:
        weights = Weights()
        for key, weight in stored.items():
            if self.leaves_out(key):
                continue
            weight.check_unquantized(key)
            name = self._name(_WRAPPERS.sub("", key))
            if name is None or name in weights:
                raise FormatError(f"tensor {key!r} has no place in the model that {CONFIG} describes")
            weights[name] = weight
        for edit in self.edits:
            weights = edit.apply(weights)
        return weights

    def stored(self, weights: Weights) -> Weights:
        """The reverse of `weights`."""
        for edit in reversed(self.edits):
            weights = edit.undo(weights)
        return {self._key(name): weight for name, weight in weights.items()}

    def _key(self, name: str) -> str:
        """Of several keys that give one name, the last in `names` is taken."""
        keys = {ours: theirs for theirs, ours in self.names.items()}
        block = _BLOCK.fullmatch(name)
        own = block[2] if block else name
        module, _, suffix = own.rpartition(".")
        if module in keys and suffix in _SUFFIXES:
            key = f"{keys[module]}.{suffix}"
        elif own in keys:
            key = keys[own]
        else:
            raise FormatError(f"transformers has no place for the tensor {name!r}")
        if block:
            return f"{self.root}{self.layers}.{block[1]}.{key}"
        return key if key.startswith(_HEADS) else self.root + key

    def _name(self, key: str) -> str | None:
        if not (layer := _LAYER.fullmatch(key)):
            return self._name_in_layer(key)
        name = self._name_in_layer(layer[2])
        return f"blk.{layer[1]}.{name}" if name and int(layer[1]) < self.keys["block_count"] else None

    def _name_in_layer(self, key: str) -> str | None:
        if expert := _EXPERT.fullmatch(key):
            name = self._name_in_layer(f"{expert[1]}{{}}{expert[3]}")
            return name and name.format(expert[2])
        module, _, suffix = key.rpartition(".")
        if module in self.names and suffix in _SUFFIXES:
            return f"{self.names[module]}.{_SUFFIXES[suffix]}"
        return self.names.get(key)


def _each(pattern: str, function: Callable[[Weight], Weight]) -> Callable[[Weights], Weights]:
    def changed(name: str, weight: Weight) -> Weight:
        try:
            return function(weight) if re.search(pattern, name) else weight
        except FormatError as error:
            raise FormatError(f"tensor {name!r} does not fit {CONFIG}: {error}") from None

    return lambda weights: {name: changed(name, weight) for name, weight in weights.items()}


def change(pattern: str, apply: Callable[[Weight], Weight], undo: Callable[[Weight], Weight]) -> Edit:
    """Of each tensor that has the pattern in its name."""
    return Edit(_each(pattern, apply), _each(pattern, undo))


def change_values(pattern: str, apply: Callable[[Any], Any], undo: Callable[[Any], Any]) -> Edit:
    return change(pattern, lambda weight: weight.mapped(apply), lambda weight: weight.mapped(undo))


def reorder(pattern: str, order: NDArray[Any], axis: int = 0) -> Edit:
    back = np.argsort(order)
    return change(pattern, lambda weight: weight.reordered(order, axis), lambda weight: weight.reordered(back, axis))


def drop(pattern: str) -> Edit:
    """For tensors that the model does not use."""

    def dropped(weights: Weights) -> Weights:
        return {name: weight for name, weight in weights.items() if not re.search(pattern, name)}

    return Edit(dropped, dropped)


def add(extra: Weights) -> Edit:
    """For the tensors that GGUF has in place of settings."""

    def removed(weights: Weights) -> Weights:
        for name in extra.keys() & weights.keys():
            if not np.allclose(weights[name].load(), extra[name].load(), rtol=1e-5, atol=0):
                raise FormatError(f"no setting of transformers gives the values of {name!r}")
        return {name: weight for name, weight in weights.items() if name not in extra}

    return Edit(lambda weights: weights | extra, removed)
