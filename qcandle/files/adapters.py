"""LoRA adapters: llama.cpp's GGUF format, and what several of them do to a model together."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import FormatError
from qcandle.files import model_file
from qcandle.files.values import setting
from qcandle.tensor.qtensor import QTensor, from_array

TOKENS = "token_embd.weight"  # the factors of a table whose name ends so are stored as (tokens, rank) and (width, rank)
HEAD = "output.weight"


class Factors(NamedTuple):
    """The update is `b @ a`."""

    a: NDArray[Any]  # (rank, columns)
    b: NDArray[np.float32]  # (rows, rank), scaled

    def scaled(self, scale: float) -> "Factors":
        return Factors(self.a, self.b * np.float32(scale))


def side_by_side(parts: Sequence[Factors]) -> Factors:
    """The sum of several updates, whose ranks add up."""
    return Factors(np.vstack([part.a for part in parts]), np.hstack([part.b for part in parts]))


class Adapter(NamedTuple):
    path: Path
    scale: float
    updates: Mapping[str, Factors]  # with the scale in them
    norms: Mapping[str, NDArray[np.float32]]  # whole, as they were after training


class Changes(NamedTuple):
    """What all adapters together do to a model, by the names of its tensors."""

    updates: dict[str, Factors]
    norms: dict[str, NDArray[np.float32]]  # to put in place of the model's

    def within(self, names: Collection[str]) -> "Changes":
        updates = {name: factors for name, factors in self.updates.items() if name in names}
        return Changes(updates, {name: vector for name, vector in self.norms.items() if name in names})

    def tensors(self) -> dict[str, QTensor]:
        """As a file names and stores them."""
        arrays = dict(self.norms)
        for name, (a, b) in self.updates.items():
            arrays[f"{name}.lora_a"], arrays[f"{name}.lora_b"] = (b, a.T) if name.endswith(TOKENS) else (a, b)
        return {name: from_array(array) for name, array in arrays.items()}


def _factors(name: str, parts: Mapping[str, QTensor], alpha: float, scale: float) -> Factors:
    if f"{name}.lora_a" not in parts or f"{name}.lora_b" not in parts:
        raise FormatError(f"has only one of the two factors for {name!r}")
    a, b = (parts[f"{name}.lora_{side}"].dequantize() for side in "ab")
    if name.endswith(TOKENS):
        a, b = b.T, a
    if a.ndim != 2 or b.ndim != 2:
        raise FormatError(f"adapts {name!r}, which is no plain matrix of this model")
    if not len(a) or len(a) != b.shape[1]:
        raise FormatError(f"does not fit {name!r}: its factors are {b.shape} and {a.shape}")
    a = a.astype(np.float16) if {parts[f"{name}.lora_{side}"].dtype for side in "ab"} == {"F16"} else a
    return Factors(a, b).scaled(scale * alpha / len(a) if alpha else scale)


def _check_plain(file: model_file.ModelFile) -> None:
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise FormatError("is an activated LoRA, which is not supported")
    if file.metadata.get("adapter.type") != "lora":
        reason = "it is a whole model" if TOKENS in file.tensors else "its adapter.type is not 'lora'"
        raise FormatError(f"is not a plain LoRA adapter: {reason}")


def read_adapter(path: Path, scale: float, architecture: str) -> Adapter:
    file = model_file.open(path)
    updates = {}
    norms = {}
    try:
        _check_plain(file)
        if (theirs := file.metadata.get("general.architecture")) != architecture:
            raise FormatError(f"is for the architecture {theirs!r}, and the model is {architecture!r}")
        alpha = setting(file.metadata, "adapter.lora.alpha", float, 0.0)
        for name in dict.fromkeys(key.removesuffix(".lora_a").removesuffix(".lora_b") for key in file.tensors):
            if name in file.tensors and name.endswith(("_norm.weight", "_norm.bias")):
                norms[name] = file.tensors[name].dequantize()
            else:
                updates[name] = _factors(name, file.tensors, alpha, scale)
    except FormatError as error:
        raise FormatError(f"the adapter {path} {error}") from None
    return Adapter(path, scale, updates, norms)


def _check_fits(adapter: Adapter, base: Mapping[str, QTensor]) -> None:
    subject = f"the adapter {adapter.path}"
    for name, (a, b) in adapter.updates.items():
        if name not in base or len(base[name].shape) != 2:
            raise FormatError(f"{subject} adapts {name!r}, which is no plain matrix of this model")
        if (len(b), a.shape[1]) != (shape := base[name].shape):
            raise FormatError(f"{subject} does not fit {name!r}: its factors are {b.shape} and {a.shape}, for {shape}")
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise FormatError(f"{subject} has NaN or infinity in its update of {name!r}")
    for name, vector in adapter.norms.items():
        if name not in base or vector.shape != base[name].shape:
            raise FormatError(f"{subject} has a vector {name!r} of shape {vector.shape}, which this model has not")


def combined(adapters: Sequence[Adapter], base: Mapping[str, QTensor]) -> Changes:
    updates: dict[str, list[Factors]] = defaultdict(list)
    norms: dict[str, NDArray[np.float32]] = {}
    for adapter in adapters:
        _check_fits(adapter, base)
        for name, factors in adapter.updates.items():
            updates[name].append(factors)
        for name, trained in adapter.norms.items():
            original = base[name].dequantize()
            norms[name] = norms.get(name, original) + np.float32(adapter.scale) * (trained - original)
    return Changes({name: side_by_side(parts) for name, parts in updates.items()}, norms)
