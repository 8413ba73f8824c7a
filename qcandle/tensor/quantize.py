"""`quantize`: from numbers to blocks."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcandle.backends.cpu.plan import run_once
from qcandle.cores import thread_count
from qcandle.errors import InputError
from qcandle.integers import ceil_div, shortfall
from qcandle.kernels import target
from qcandle.quant.format import GROUP, Floats, GgmlDType, Quantized
from qcandle.quant.formats import writable
from qcandle.quant.formats.floats import F32
from qcandle.tensor.encoding import FLOAT_RUN, NOT_FINITE, TOO_LARGE, encode, encode_floats
from qcandle.tensor.qtensor import QTensor, as_float32, row_bytes

_WEIGHTS_AT_ONCE = 1 << 22  # that are held as float32


def _importance(importance: ArrayLike, shape: tuple[int, ...], floor: float) -> NDArray[np.float32]:
    """(1 or the number of matrices, columns), at most 1, with a floor so that no column is given up."""
    values = as_float32(importance, "importance")
    if values.shape not in (shape[-1:], (*shape[:-2], shape[-1])):
        raise InputError(
            f"importance needs a number for each of the {shape[-1]} columns, but has the shape {values.shape}"
        )
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError("importance must be finite and not negative")
    values = values.reshape(-1, shape[-1])
    values = values / np.maximum(values.max(axis=1, keepdims=True), np.float32(1e-30))
    return values + np.float32(floor) * np.median(values, axis=1, keepdims=True) + np.float32(1e-9)


def encoded_rows(
    x: NDArray[np.float32], format: GgmlDType, importance: Any, threads: int, carry: Any = None
) -> NDArray[np.uint8]:
    flags = np.zeros(2, np.int64)
    if isinstance(format, Quantized):
        rows = x if importance is not None else x.reshape(-1, format.columns)  # fills the lanes, however few the rows
        out = np.empty((len(rows), rows.shape[1] // format.columns), format.block)
        task = encode(rows.view(F32.block), importance, carry, out, flags, format=format)
        units = ceil_div(len(rows), target.current().tile_rows)
    else:
        assert isinstance(format, Floats)
        flat = np.pad(x.ravel(), (0, shortfall(x.size, GROUP))) if x.size % GROUP else x.ravel()
        out = np.empty(flat.size, format.block[0].base)
        task = encode_floats(flat, out, flags, format=format)
        units = ceil_div(flat.size, FLOAT_RUN)
        out = out[: x.size]
    run_once(task, units, threads, cost=1000 * x.size)
    if flags[NOT_FINITE]:
        raise InputError("the weights hold NaN or infinity, which cannot be quantized")
    if flags[TOO_LARGE]:
        raise InputError(f"a weight of magnitude {abs(x).max():.3g} is too large for {format}")
    return out.view(np.uint8).reshape(len(x), -1)


def quantize(
    array: ArrayLike | QTensor,
    type: str | GgmlDType,
    importance: ArrayLike | None = None,
    *,
    threads: int | None = None,
) -> QTensor:
    """`importance` says how much each column's errors matter: (columns,), or (experts, columns) for a 3-D array."""
    format = writable(type)
    threads = thread_count(threads)
    source: Any = array if isinstance(array, QTensor | np.ndarray) else as_float32(array, "the weights")
    if not source.shape:
        raise InputError("a single number cannot be quantized")
    shape = source.shape
    count = prod(source.shape[:-1])
    columns = source.shape[-1]
    data = np.empty((count, row_bytes(format, columns)), np.uint8)
    if data.size:
        rows = QTensor(source.data, source.dtype, (count, columns)) if isinstance(source, QTensor) else source
        rows = rows if isinstance(rows, QTensor) else rows.reshape(count, columns)
        matrices: Any = [None] if importance is None else _importance(importance, shape, format.importance_floor)
        height = count // len(matrices)
        step = max(1, _WEIGHTS_AT_ONCE // columns // GROUP) * GROUP
        for index, weights in enumerate(matrices):
            for start in range(index * height, (index + 1) * height, step):
                run = slice(start, min(start + step, (index + 1) * height))
                x = rows[run].dequantize(threads=threads) if isinstance(rows, QTensor) else rows[run]
                data[run] = encoded_rows(as_float32(x, "the weights"), format, weights, threads)
    return QTensor(data, format, shape)
