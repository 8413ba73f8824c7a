"""A graph's parameters, laid out for the kernels that read them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.fused import Convolution, Product, each_projection
from qcandle.backends.cpu.products.matrix import Matrix, compile_interleaving
from qcandle.backends.cpu.products.product import BAND
from qcandle.backends.interface import Settings
from qcandle.backends.parameters import each_parameter
from qcandle.graph.operations import Embed, Route
from qcandle.graph.values import Parameter, Value
from qcandle.integers import shortfall
from qcandle.kernels.maths import drop_bits
from qcandle.kernels.memory import Arena
from qcandle.quant.format import Floats, Quantized
from qcandle.quant.formats.floats import BF16

if TYPE_CHECKING:
    from qcandle.tensor.qtensor import QTensor


def _plain_weights(values: Iterable[Value | None]) -> set[Parameter]:
    return {value.projection.weight for value in values if isinstance(value, Product) and value.is_plain}


def _roundable_factors(order: Sequence[Value], tensors: Mapping[str, QTensor]) -> set[Parameter | None]:
    """Those of updates to quantized matrices. Beside int8 activations, bfloat16 loses nothing that shows."""
    factors: set[Parameter | None] = set()
    for projection, reduced in each_projection(order):
        if projection.update and isinstance(tensors[projection.weight.name].dtype, Quantized):
            factors |= {projection.update, *_plain_weights([reduced])}
    return factors


class Placed:
    _rounds_factors = True

    def __init__(
        self,
        order: Sequence[Value],
        tensors: Mapping[str, QTensor],
        settings: Settings,
        other_matrices: Iterable[Parameter] = (),
    ) -> None:
        """`order` has every value of a fused graph."""
        self.matrices: dict[Parameter, Matrix] = {}  # a table that is also multiplied is held once
        self.vectors: dict[Parameter | None, Any] = {None: None}  # float32, padded with zeros to whole bands
        self.updates: dict[Parameter | None, Any] = {None: None}  # as an `Epilogue` takes them
        self.taps: dict[Parameter, NDArray[np.float32]] = {}  # (length, whole bands of columns)
        self.narrow: set[Parameter] = set()  # of the matrices, those that have the `narrow` product
        self._settings = settings
        self._arena = Arena()

        projections = [projection for projection, _ in each_projection(order)]
        multiplied = {projection.weight for projection in projections}.union(other_matrices)
        biases = {projection.bias for projection in projections}
        updates = {projection.update for projection in projections}
        tables = {value.table for value in order if isinstance(value, Embed)}
        taps = {value.taps for value in order if isinstance(value, Convolution)}
        few_rows = _plain_weights(reduced for _, reduced in each_projection(order))
        few_rows |= _plain_weights(value.logits for value in order if isinstance(value, Route))
        rounded = _roundable_factors(order, tensors) if self._rounds_factors else set()

        if not settings.mmap:
            names = sorted(parameter.name for parameter in multiplied)  # so that an error always names the same one
            compile_interleaving({tensors[name]._format() for name in names}, settings.threads)
        every = (parameter for value in order for parameter in value.parameters())
        for parameter, tensor in each_parameter(every, tensors, settings):
            if parameter in few_rows and isinstance(tensor.dtype, Floats):
                self.narrow.add(parameter)
                self.matrices[parameter] = self._for_narrow_products(tensor, parameter in rounded)
            elif parameter in multiplied:
                self.matrices[parameter] = self._for_products(tensor)
            elif parameter in tables:
                self.matrices[parameter] = self._as_in_the_file(tensor)
            if parameter in updates:
                self.updates[parameter] = self._for_updates(tensor, parameter in rounded)
            if parameter in taps:
                self.taps[parameter] = np.ascontiguousarray(_padded(tensor.dequantize(threads=1), axis=0).T)
            if len(parameter.shape) == 1:
                self.vectors[parameter] = _padded(tensor, axis=0)
            elif parameter in biases:  # one expert's after another's
                self.vectors[parameter] = _padded(tensor.dequantize(threads=1), axis=1).ravel()

    def _for_products(self, tensor: QTensor) -> Matrix:
        *experts, rows, columns = tensor.shape
        data = tensor.data
        if experts:
            data = _padded(data.reshape(*experts, rows, -1), axis=1).reshape(-1, data.shape[1])
        matrix = replace(Matrix.over(data, tensor.dtype, columns), rows=rows, experts=experts[0] if experts else 1)
        return matrix if self._settings.mmap else matrix.interleaved(self._arena, self._settings.threads)

    def _for_narrow_products(self, tensor: QTensor, is_rounded: bool) -> Matrix:
        if is_rounded and tensor.dtype == "F32":
            return Matrix.over(
                self._held(_bfloat16(tensor.dequantize(threads=1))).view(np.uint8), BF16(), tensor.shape[1]
            )
        return self._as_in_the_file(tensor)

    def _for_updates(self, tensor: QTensor, is_rounded: bool) -> NDArray[Any]:
        update = tensor.dequantize(threads=1)
        if is_rounded:
            update = np.pad(_bfloat16(update), [(0, 0), (0, update.shape[1] % 2)]).view(np.uint32)
        return self._held(by_bands(update))

    def _held(self, array: NDArray[Any]) -> NDArray[Any]:
        copy = self._arena.take(array.dtype, *array.shape)
        copy[:] = array
        return copy

    def _as_in_the_file(self, tensor: QTensor) -> Matrix:
        data = tensor.data if self._settings.mmap else self._held(tensor.data)
        return Matrix.over(data, tensor.dtype, tensor.shape[1])


def _bfloat16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    bits: Any = values.view(np.uint32)  # an array has the operators of a kernel's vector
    return np.ascontiguousarray(drop_bits(bits, 16), np.uint16)


def by_bands(update: NDArray[Any]) -> NDArray[Any]:
    """From (rows, rank) to (bands, rank, BAND)."""
    return _padded(update, axis=0).reshape(-1, BAND, update.shape[1]).swapaxes(1, 2)


def _padded(array: NDArray[Any], axis: int) -> NDArray[Any]:
    """With zeros, to whole bands along one axis."""
    missing = list(array.shape)
    missing[axis] = shortfall(array.shape[axis], BAND)
    return np.concatenate([array, np.zeros(missing, array.dtype)], axis) if missing[axis] else array
