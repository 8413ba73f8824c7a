"""A model with its adapters added into its weights. Each sum is made only when it is written."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.adapters import open_adapter
from qcandle.files.adapters import HEAD, TOKENS, Factors
from qcandle.files.model_file import ModelFile
from qcandle.graph.operations import ExpertLinear, Linear
from qcandle.graph.values import flattened, ordered
from qcandle.models.decoder import Decoder
from qcandle.quant.formats import named
from qcandle.runtime.adapting import adapted
from qcandle.tensor.qtensor import Deferred, QTensor, from_array

_ROWS_AT_ONCE = 1024


def gain_names(network: Decoder) -> dict[str, str]:
    """For each matrix whose product is multiplied by another tensor, the name of that one."""
    products = (value for value in ordered(flattened(network.results)) if isinstance(value, Linear | ExpertLinear))
    return {product.weight.name: product.gain.name for product in products if product.gain}


def _sum(base: QTensor, factors: Factors, gain: QTensor | None) -> NDArray[np.float32]:
    """A `gain` will multiply the whole matrix, and an update is not meant to have it."""
    a = factors.a.astype(np.float32)
    b = factors.b if gain is None else factors.b / gain.dequantize()
    values = base._present().dequantize().reshape(len(b), -1)
    for start in range(0, len(b), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        values[rows] += b[rows] @ a
    return values


def _in_place_of(base: QTensor, make: Callable[[], NDArray[np.float32]]) -> QTensor:
    return Deferred(named("F32"), base.shape, lambda: from_array(make().reshape(base.shape)), base._release)


def merged(file: ModelFile, located: Sequence[tuple[Path, float]]) -> ModelFile:
    """It computes what the model does with those adapters and scales. The tensors that change become float32."""
    if not located:
        return file
    adapters = [open_adapter(path, scale, file.metadata, file.tensors) for path, scale in located]
    model = adapted(file.metadata, file.tensors, adapters)
    updates = model.changes.updates
    gains = gain_names(model.network)
    tensors = dict(file.tensors)
    if "logits" in model.network.results and updates.keys() & {TOKENS, HEAD}:
        tensors.setdefault(HEAD, tensors[TOKENS])  # each has an update of its own, so they are tied no longer
    for name, factors in updates.items():
        gain = tensors[gains[name]] if name in gains else None
        tensors[name] = _in_place_of(tensors[name], partial(_sum, tensors[name], factors, gain))
    for name, vector in model.changes.norms.items():
        tensors[name] = from_array(vector.reshape(tensors[name].shape))
    return ModelFile(dict(file.metadata), tensors)
