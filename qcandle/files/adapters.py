"""LoRA adapters in llama.cpp's GGUF format."""

from collections.abc import Mapping
from math import isfinite
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import FormatError, InputError
from qcandle.files import model_file
from qcandle.files.values import setting
from qcandle.tensor.qtensor import QTensor, from_array

_TOKENS = "token_embd.weight"  # its factors are stored as (tokens, rank) and (width, rank)


class Factors(NamedTuple):
    """The update is `b @ a`. Several adapters of one tensor are laid side by side along the rank."""

    a: NDArray[Any]  # (rank, columns)
    b: NDArray[np.float32]  # (rows, rank), scaled


def _factors(
    name: str, parts: Mapping[str, QTensor], base: Mapping[str, QTensor], alpha: float, scale: float
) -> Factors:
    if f"{name}.lora_a" not in parts or f"{name}.lora_b" not in parts:
        raise FormatError(f"has only one of the two factors for {name!r}")
    if name not in base or len(base[name].shape) != 2:
        raise FormatError(f"adapts {name!r}, which is no plain matrix of this model")
    a, b = (parts[f"{name}.lora_{side}"].dequantize() for side in "ab")
    if name == _TOKENS:
        a, b = b.T, a
    if a.ndim != 2 or b.ndim != 2 or not len(a) or len(a) != b.shape[1] or (len(b), a.shape[1]) != base[name].shape:
        raise FormatError(f"does not fit {name!r}: its factors are {b.shape} and {a.shape}, for {base[name].shape}")
    a = a.astype(np.float16) if {parts[f"{name}.lora_{side}"].dtype for side in "ab"} == {"F16"} else a
    return Factors(a, b * np.float32(scale * alpha / len(a) if alpha else scale))


def _norm_change(name: str, trained: QTensor, base: Mapping[str, QTensor]) -> NDArray[np.float32]:
    """An adapter has a norm's whole vector, as it was after training."""
    if name not in base or trained.shape != base[name].shape:
        raise FormatError(f"has a vector {name!r} of shape {trained.shape}, which this model has not")
    return trained.dequantize() - base[name].dequantize()


def read_adapters(adapters: Mapping[Any, float], base: Mapping[str, QTensor], architecture: str) -> dict[str, QTensor]:
    """The tensors to add to the model's, or to put in their place: factors as a file names them, and norms."""
    found: dict[str, Factors] = {}
    norms: dict[str, NDArray[np.float32]] = {}
    for path, scale in adapters.items():
        if not (isinstance(scale, Real) and isfinite(scale)):
            raise InputError(f"the scale of {path} must be a number, not {scale!r}")
        file = model_file.open(path)
        try:
            if file.metadata.get("adapter.type") != "lora" or "adapter.alora.invocation_tokens" in file.metadata:
                raise FormatError("is not a plain LoRA adapter")
            if (theirs := file.metadata.get("general.architecture")) != architecture:
                raise FormatError(f"is for the architecture {theirs!r}, and the model is {architecture!r}")
            alpha = setting(file.metadata, "adapter.lora.alpha", float, 0.0)
            for name in dict.fromkeys(key.removesuffix(".lora_a").removesuffix(".lora_b") for key in file.tensors):
                if name in file.tensors and name.endswith(("_norm.weight", "_norm.bias")):
                    change = np.float32(scale) * _norm_change(name, file.tensors[name], base)
                    norms[name] = norms.get(name, base[name].dequantize()) + change
                else:
                    new = _factors(name, file.tensors, base, alpha, scale)
                    old = found.get(name)
                    found[name] = Factors(np.vstack([old.a, new.a]), np.hstack([old.b, new.b])) if old else new
        except FormatError as error:
            raise FormatError(f"the adapter {path} {error}") from None

    arrays = dict(norms)
    for name, (a, b) in found.items():
        arrays[f"{name}.lora_a"], arrays[f"{name}.lora_b"] = (b, a.T) if name == _TOKENS else (a, b)
    return {name: from_array(array) for name, array in arrays.items()}
