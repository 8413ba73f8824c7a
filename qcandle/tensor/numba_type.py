"""`QTensor` as a type of Numba's. This is imported when Numba first meets one, so nobody else pays for Numba."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    make_attribute_wrapper,
    models,
    overload_method,
    register_jitable,
    register_model,
    unbox,
)

from qcandle.backends.cpu.products.activations import SPARE_TOKENS
from qcandle.backends.cpu.products.matmul import LONGEST_RUN
from qcandle.backends.cpu.products.product import BAND, Tiling
from qcandle.errors import BadIndexError, InputError
from qcandle.kernels import cache as disk
from qcandle.kernels import target
from qcandle.kernels.kernel import kernel
from qcandle.kernels.memory import CACHE_LINE
from qcandle.kernels.numba_calls import emit_call
from qcandle.quant.format import GROUP, Format
from qcandle.quant.formats import BY_NAME
from qcandle.tensor import numba_kernels
from qcandle.tensor.qtensor import QTensor

_DATA = types.Array(types.uint8, 2, "C", readonly=True)


class QTensorType(types.Type):
    """Numba's cache knows a type by its name, so that has all that decides the code."""

    def __init__(self, format_name: str, rank: int, target_name: str, version: str) -> None:
        self.format_name = format_name
        self.shape_type = types.UniTuple(types.intp, rank)
        self.target_name = target_name
        super().__init__(f"QTensor({format_name}, {rank}d, {target_name}, {version})")

    @property
    def format(self) -> Any:
        return BY_NAME[self.format_name]


def type_of(format: type[Format], rank: int, chosen: target.Target) -> QTensorType:
    version = disk.sources_digest()
    if not disk.is_ours(format):
        version += disk.digest(numba_kernels.dot.source("dot", (), {"format": format(), "dtype": "float32"}))
    return QTensorType(format.__name__, rank, chosen.name, version)


@register_model(QTensorType)
class _Model(models.StructModel):
    def __init__(self, manager: Any, w: QTensorType) -> None:
        super().__init__(manager, w, [("data", _DATA), ("shape", w.shape_type)])


make_attribute_wrapper(QTensorType, "data", "data")
make_attribute_wrapper(QTensorType, "shape", "shape")


@unbox(QTensorType)
def _unbox(w: QTensorType, tensor: Any, c: Any) -> Any:
    fields = cgutils.create_struct_proxy(w)(c.context, c.builder)
    failed = cgutils.false_bit
    for name, kind in (("data", _DATA), ("shape", w.shape_type)):
        attribute = c.pyapi.object_getattr_string(tensor, name)
        native = c.unbox(kind, attribute)
        c.pyapi.decref(attribute)
        setattr(fields, name, native.value)
        failed = c.builder.or_(failed, native.is_error)
    return NativeValue(fields._getvalue(), is_error=failed)


@box(QTensorType)
def _box(w: QTensorType, value: Any, c: Any) -> Any:
    fields = cgutils.create_struct_proxy(w)(c.context, c.builder, value)
    maker, name = (c.pyapi.unserialize(c.pyapi.serialize_object(constant)) for constant in (QTensor, w.format_name))
    arguments = c.box(_DATA, fields.data), name, c.box(w.shape_type, fields.shape)
    tensor = c.pyapi.call_function_objargs(maker, arguments)
    for reference in (maker, *arguments):
        c.pyapi.decref(reference)
    return tensor


@lower_constant(QTensorType)
def _constant(context: Any, builder: Any, w: QTensorType, tensor: QTensor) -> Any:
    """A global is frozen into the function, as an array would be."""
    fields = cgutils.create_struct_proxy(w)(context, builder)
    fields.data = context.make_constant_array(builder, _DATA, tensor.data)
    fields.shape = context.get_constant_generic(builder, w.shape_type, tensor.shape)
    return fields._getvalue()


def _traced(callee: kernel, w: QTensorType, **constants: Hashable) -> Any:
    """For Numba's code to call with a tuple of the kernel's arguments. Arrays and pointers go as addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integers = []
        for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True):
            if isinstance(kind, types.Array):
                value = context.make_array(kind)(context, builder, value).data
            is_integer = isinstance(kind, types.Integer)
            integers.append(value if is_integer else builder.ptrtoint(value, cgutils.intp_t))
        with target.using(target.TARGETS[w.target_name]):
            emit_call(context, builder, callee, integers, format=w.format, **constants)
        return context.get_dummy_value()

    return intrinsic(lambda _, arguments: (types.none(arguments), generate))


@intrinsic
def _on_the_stack(_: Any, like: Any) -> Any:
    """A pointer to room for one element of an array's type."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(like.dtype))

    return types.CPointer(like.dtype)(like), generate


def _check_floats(name: str, array: Any, rank: int | None) -> None:
    is_floats = isinstance(array, types.Array) and array.dtype in (types.float32, types.float64)
    if not (is_floats and array.ndim >= 1 and rank in (None, array.ndim)):
        raise TypingError(f"{name} must be {'a 1-D' if rank else 'an'} array of float32 or float64, not {array}")


def _check_row_type(row: Any) -> None:
    if not isinstance(row, types.Integer):
        raise TypingError(f"row must be an integer, not {row}")


@register_jitable(inline="always")
def _row_address(w: Any, row: int, length: int) -> Any:
    if not 0 <= row < w.data.shape[0]:
        raise BadIndexError("the QTensor has no such row")
    if length != w.shape[-1]:
        raise InputError("the array is not as long as a row of the QTensor")
    return np.intp(w.data.ctypes.data) + np.intp(row) * w.data.shape[1]


@overload_method(QTensorType, "dot")
def _dot(w: Any, row: Any, x: Any) -> Callable[..., Any]:
    _check_row_type(row)
    _check_floats("x", x, 1)
    fused_dot = _traced(numba_kernels.dot, w, dtype=x.dtype.name)

    def dot(w: Any, row: Any, x: Any) -> Any:
        result = _on_the_stack(x)
        fused_dot((_row_address(w, row, len(x)), len(x), np.ascontiguousarray(x), result))
        return result[0]

    return dot


@overload_method(QTensorType, "dequantize_row")
def _dequantize_row(w: Any, row: Any, out: Any) -> Callable[..., Any]:
    _check_row_type(row)
    _check_floats("out", out, 1)
    if not out.mutable:
        raise TypingError("out is read-only")
    expand = _traced(numba_kernels.dequantize_row, w, dtype=out.dtype.name)

    def in_place(w: Any, row: Any, out: Any) -> None:
        expand((_row_address(w, row, len(out)), len(out), out))

    def through_a_copy(w: Any, row: Any, out: Any) -> None:
        values = np.empty(len(out), out.dtype)
        w.dequantize_row(row, values)
        for column in range(len(out)):
            out[column] = values[column]

    return in_place if out.layout in "CF" else through_a_copy


@register_jitable
def _with_width(matrix: Any, width: int, dtype: Any) -> Any:
    """A copy, cut short or padded with zeros."""
    copy = np.zeros((len(matrix), width), dtype)
    for row in range(len(matrix)):
        for column in range(min(width, matrix.shape[1])):
            copy[row, column] = matrix[row, column]
    return copy


@overload_method(QTensorType, "matmul_t")
def _matmul_t(w: Any, x: Any) -> Callable[..., Any]:
    _check_floats("x", x, None)
    if len(w.shape_type) != 2:
        raise TypingError(f"matmul_t needs a matrix, not {w}")
    block_bytes = w.format.block.itemsize
    block_columns = w.format.columns
    with target.using(target.TARGETS[w.target_name]):  # a vector is one token, so it needs only the first of them
        one, few, many = (Tiling.best(w.format, tokens if x.ndim > 1 else 1, False) for tokens in (1, 4, LONGEST_RUN))
    for_one, for_few, for_many = (_traced(numba_kernels.multiply, w, tiling=tiling) for tiling in (one, few, many))

    def matmul_t(w: Any, x: Any) -> Any:
        rows, columns = w.shape
        if x.shape[-1] != columns:
            raise InputError("x's last axis is not as long as a row of the QTensor")
        tokens = 1
        for length in x.shape[:-1] + (1,):  # noqa: RUF005  (Numba unpacks no tuple into another)
            tokens *= length
        groups = (columns + GROUP - 1) // GROUP
        bands = (rows + BAND - 1) // BAND
        data = w.data
        if columns % block_columns:
            data = _with_width(data, groups * block_bytes, np.uint8)
        inputs = _with_width(np.ascontiguousarray(x).reshape((tokens, columns)), groups * GROUP, np.float32)
        out = np.empty((tokens, bands * BAND), np.float32)
        room = min(tokens, LONGEST_RUN) + SPARE_TOKENS
        scratch = np.zeros(groups * room * numba_kernels.SCRATCH_BYTES + CACHE_LINE, np.uint8)
        for first in range(0, tokens, LONGEST_RUN):
            count = min(LONGEST_RUN, tokens - first)
            arguments = (data, rows, groups, inputs[first], count, scratch, out[first])
            if count == 1:
                for_one(arguments)
            elif count <= 4:
                for_few(arguments)
            else:
                for_many(arguments)
        return _with_width(out, rows, np.float32).reshape(x.shape[:-1] + (rows,))  # noqa: RUF005

    return matmul_t
