"""A file's tensors in other types, each made only when it is written."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.recipes import FILE_TYPES, choose_types
from qcandle.errors import InputError
from qcandle.files.model_file import ModelFile
from qcandle.progress import Progress
from qcandle.quant.format import GgmlDType
from qcandle.tensor.qtensor import Deferred, QTensor
from qcandle.tensor.quantize import quantize

Importance = Mapping[str, NDArray[np.float32]]


def _shaped(importance: Importance, name: str, tensor: QTensor) -> NDArray[np.float32] | None:
    shape = (*tensor.shape[:-2], tensor.shape[-1])
    if name not in importance:
        return None
    if importance[name].size != prod(shape):
        raise InputError(f"the importance matrix is for another model: it does not fit {name!r}")
    return importance[name].reshape(shape)


def retyped(
    tensors: Mapping[str, QTensor],
    types: Mapping[str, GgmlDType],
    *,
    progress: Progress,
    threads: int | None = None,
    importance: Importance | None = None,
) -> dict[str, QTensor]:
    """Tensors that `types` does not name, or that have their type already, keep their bytes."""
    done = 0
    total = sum(tensor.nbytes for tensor in tensors.values())

    def make(name: str, weights: NDArray[np.float32] | None) -> QTensor:
        nonlocal done
        source = tensors[name]
        progress("convert", done, total)
        made = source._present()
        try:
            made = (
                made
                if types.get(name, source.dtype) == source.dtype
                else quantize(made, types[name], weights, threads=threads)
            )
        except InputError as error:
            raise InputError(f"tensor {name!r}: {error}") from None
        done += source.nbytes
        progress("convert", done, total)
        return made

    def deferred(name: str, source: QTensor) -> QTensor:
        if name not in types and not isinstance(source.dtype, GgmlDType):
            return source
        weights = _shaped(importance or {}, name, source)
        return Deferred(types.get(name, source.dtype), source.shape, partial(make, name, weights), source._release)

    return {name: deferred(name, source) for name, source in tensors.items()}


def described(metadata: Mapping[str, Any], recipe: str) -> dict[str, Any]:
    """What an earlier quantizer said of its importance matrix no longer holds."""
    kept = {key: value for key, value in metadata.items() if not key.startswith("quantize.imatrix.")}
    return kept | {"general.file_type": FILE_TYPES[recipe], "general.quantization_version": 2}


def quantized(
    file: ModelFile,
    recipe: str,
    *,
    progress: Progress,
    threads: int | None = None,
    overrides: Sequence[tuple[re.Pattern[str], GgmlDType]] = (),
) -> tuple[dict[str, QTensor], dict[str, Any]]:
    """The tensors and metadata to save."""
    types = choose_types(recipe, file.tensors, file.metadata, overrides=overrides)
    return retyped(file.tensors, types, progress=progress, threads=threads), described(file.metadata, recipe)
