"""What a family says of its checkpoints: GGUF's keys, the tensors' names, and the edits that the tensors need."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from qcandle.convert.layout import CONFIG
from qcandle.convert.weights import Weight, Weights
from qcandle.errors import FormatError

Edit = Callable[[Weights], Weights]

_WRAPPERS = re.compile(r"^((model|language_model|transformer|bert|roberta|nomic_bert)\.)+")
_OTHER_SENSES = re.compile(r"(visual|vision_\w+|audio_tower|embed_(vision|audio)|multi_modal_projector)\.")
_LAYER = re.compile(r"(?:layers|h|encoder\.layers?)\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(.*experts\.)(\d+)(\..+)")
_SUFFIXES = {"weight": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}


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

    def weights(self, stored: Weights) -> Weights:
        weights = Weights()
        for key, weight in stored.items():
            unwrapped = _WRAPPERS.sub("", key)
            if re.search(self.unused, key) or _OTHER_SENSES.match(unwrapped):
                continue
            weight.check_unquantized(key)
            name = self._name(unwrapped)
            if name is None or name in weights:
                raise FormatError(f"tensor {key!r} has no place in the model that {CONFIG} describes")
            weights[name] = weight
        for edit in self.edits:
            weights = edit(weights)
        return weights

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


def change(pattern: str, function: Callable[[Weight], Weight]) -> Edit:
    """Of each tensor that has the pattern in its name."""

    def changed(name: str, weight: Weight) -> Weight:
        try:
            return function(weight) if re.search(pattern, name) else weight
        except FormatError as error:
            raise FormatError(f"tensor {name!r} does not fit {CONFIG}: {error}") from None

    return lambda weights: {name: changed(name, weight) for name, weight in weights.items()}


def drop(pattern: str) -> Edit:
    return lambda weights: {name: weight for name, weight in weights.items() if not re.search(pattern, name)}


def add(extra: Weights) -> Edit:
    """For the tensors that GGUF has in place of settings."""
    return lambda weights: weights | extra
