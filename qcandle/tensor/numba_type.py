"""`QTensor` as a type of Numba's. This is imported when Numba first meets one, so nobody else pays for Numba."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.core.registry import cpu_target
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    make_attribute_wrapper,
    models,
    overload,
    overload_method,
    register_jitable,
    register_model,
    unbox,
)

from qcandle.backends.cpu.products.activations import SPARE_TOKENS
from qcandle.backends.cpu.products.matmul import LONGEST_RUN
from qcandle.backends.cpu.products.product import BAND, Tiling
from qcandle.kernels import cache as disk
from qcandle.kernels import target
from qcandle.kernels.kernel import kernel
from qcandle.kernels.memory import CACHE_LINE
from qcandle.kernels.numba_calls import emit_call
from qcandle.quant.format import GROUP, Format
from qcandle.quant.formats import BY_NAME
from qcandle.tensor import numba_faults, numba_kernels
from qcandle.tensor.numba_faults import Fault, raise_if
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
        super().__init__(manager, w, [("data", _DATA), ("shape", w.shape_type), ("mailbox", types.uintp)])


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
    fields.mailbox = mailbox = numba_faults.open_mailbox(c)
    return NativeValue(fields._getvalue(), failed, cleanup=partial(numba_faults.deliver, c, mailbox))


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


def _emit(context: Any, builder: Any, w: QTensorType, callee: kernel, arguments: list[Any], **constants: Any) -> None:
    with target.using(target.TARGETS[w.target_name]):
        emit_call(context, builder, callee, arguments, format=w.format, **constants)


def _row_arguments(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Check (w, row, array), and give the row's address, its length and the array's address.

    This is emitted in place. Around a compiled helper, Numba would count references for every row.
    """
    w_type, row_type, array_type = signature.args
    w = cgutils.create_struct_proxy(w_type)(context, builder, arguments[0])
    data = context.make_array(_DATA)(context, builder, w.data)
    rows, row_bytes = cgutils.unpack_tuple(builder, data.shape)
    columns = cgutils.unpack_tuple(builder, w.shape)[-1]
    row = context.cast(builder, arguments[1], row_type, types.intp)
    array = context.make_array(array_type)(context, builder, arguments[2])
    raise_if(context, builder, builder.icmp_unsigned(">=", row, rows), Fault.ROW, w.mailbox)
    raise_if(context, builder, builder.icmp_signed("!=", array.nitems, columns), Fault.LENGTH, w.mailbox)
    return [builder.gep(data.data, [builder.mul(row, row_bytes)]), columns, array.data]


@intrinsic
def _dot_contiguous(_: Any, w: Any, row: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = cgutils.alloca_once(builder, context.get_data_type(x.dtype))
        given = [*_row_arguments(context, builder, signature, arguments), result]
        _emit(context, builder, w, numba_kernels.dot, given, dtype=x.dtype.name)
        return builder.load(result)

    return x.dtype(w, row, x), generate


@intrinsic
def _dequantize_contiguous(_: Any, w: Any, row: Any, out: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = _row_arguments(context, builder, signature, arguments)
        _emit(context, builder, w, numba_kernels.dequantize_row, given, dtype=out.dtype.name)
        return context.get_dummy_value()

    return types.none(w, row, out), generate


@intrinsic
def _require_length(_: Any, w: Any, is_right: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        mailbox = cgutils.create_struct_proxy(w)(context, builder, arguments[0]).mailbox
        raise_if(context, builder, builder.not_(arguments[1]), Fault.LENGTH, mailbox)
        return context.get_dummy_value()

    return types.none(w, types.boolean), generate


def _multiplier(w: QTensorType, tokens: int) -> Any:
    """`numba_kernels.multiply`, tiled for that many tokens. Numba's code calls it with a tuple of its arguments."""
    with target.using(target.TARGETS[w.target_name]):
        tiling = Tiling.best(w.format, tokens, exact=False)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True)
        ]
        _emit(context, builder, w, numba_kernels.multiply, given, tiling=tiling)
        return context.get_dummy_value()

    return intrinsic(lambda _, arguments: (types.none(arguments), generate))


def _check_floats(name: str, array: Any, rank: int | None) -> None:
    is_floats = isinstance(array, types.Array) and array.dtype in (types.float32, types.float64)
    if not (is_floats and array.ndim >= 1 and rank in (None, array.ndim)):
        raise TypingError(f"{name} must be {'a 1-D' if rank else 'an'} array of float32 or float64, not {array}")


def _check_row_type(row: Any) -> None:
    if not isinstance(row, types.Integer):
        raise TypingError(f"row must be an integer, not {row}")


@overload_method(QTensorType, "dot", inline="always", strict=False)
def _dot(w: Any, row: Any, x: Any) -> Callable[..., Any]:
    _check_row_type(row)
    _check_floats("x", x, 1)
    if x.is_contig:
        return lambda w, row, x: _dot_contiguous(w, row, x)
    return lambda w, row, x: _dot_contiguous(w, row, np.ascontiguousarray(x))


@register_jitable
def _dequantize_strided(w: Any, row: int, out: Any) -> None:
    values = np.empty(len(out), out.dtype)
    _dequantize_contiguous(w, row, values)
    for column in range(len(out)):
        out[column] = values[column]


@overload_method(QTensorType, "dequantize_row", inline="always", strict=False)
def _dequantize_row(w: Any, row: Any, out: Any) -> Callable[..., Any]:
    _check_row_type(row)
    _check_floats("out", out, 1)
    if not out.mutable:
        raise TypingError("out is read-only")
    dequantize = _dequantize_contiguous if out.is_contig else _dequantize_strided
    return lambda w, row, out: dequantize(w, row, out)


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
    is_one_token = x.ndim == 1
    for_one, for_few, for_many = (_multiplier(w, 1 if is_one_token else tokens) for tokens in (1, 4, LONGEST_RUN))

    def matmul_t(w: Any, x: Any) -> Any:
        rows, columns = w.shape
        _require_length(w, x.shape[-1] == columns)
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


@overload(len, strict=False)
def _length(w: Any) -> Any:
    return (lambda w: w.shape[0]) if isinstance(w, QTensorType) else None


# A tensor that is a global is first met in the middle of a compilation, after Numba has looked for new types.
cpu_target.typing_context.refresh()
cpu_target.target_context.refresh()
