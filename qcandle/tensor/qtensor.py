"""`QTensor`: a tensor in its stored form."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Forms, new_activations, prepare
from qcandle.backends.cpu.products.matmul import Affine, Runs, Target, project
from qcandle.backends.cpu.products.matrix import Matrix, expand_rows
from qcandle.cores import thread_count
from qcandle.errors import BadIndexError, FormatError, InputError
from qcandle.integers import round_up, shortfall
from qcandle.kernels import target
from qcandle.quant.format import GROUP, Format, GgmlDType
from qcandle.quant.formats import BY_NAME, named
from qcandle.quant.formats.plain import Plain


def row_bytes(dtype: GgmlDType, columns: int) -> int:
    if columns % dtype.block_size:
        raise InputError(f"a row of {columns} weights is not whole {dtype} blocks of {dtype.block_size}")
    return columns // dtype.block_size * dtype.block_bytes


def as_float32(array: ArrayLike, what: str) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(np.float32, order="C", casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be an array of real numbers: {error}") from None


@cache
def _numba_type(format: type[Format], rank: int, chosen: target.Target) -> Any:
    from qcandle.tensor.numba_type import type_of

    return type_of(format, rank, chosen)


class QTensor:
    """Blocks as a file stores them, over any buffer. Nothing is copied, and the buffer is never written."""

    def __init__(self, data: Any, dtype: str | GgmlDType, shape: Sequence[int]) -> None:
        self._dtype: GgmlDType | int = named(dtype)
        self._shape = tuple(map(operator.index, shape))
        if not self._shape or min(self._shape) < 0:
            raise InputError(f"{self._shape} is not the shape of a tensor")
        rows = prod(self._shape[:-1])
        width = row_bytes(self._dtype, self._shape[-1])
        raw = np.ascontiguousarray(data if isinstance(data, np.ndarray) else memoryview(data)).ravel().view(np.uint8)
        if raw.size != rows * width:
            raise InputError(f"a {self._dtype} tensor of shape {self._shape} has {rows * width} bytes, not {raw.size}")
        self._data = raw.reshape(rows, width)
        self._data.flags.writeable = False

    @property
    def dtype(self) -> Any:
        """A `GgmlDType`, or the file's integer for a type that qcandle does not know."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def data(self) -> NDArray[np.uint8]:
        """Read-only, (rows, bytes in a row)."""
        return self._data

    @property
    def nbytes(self) -> int:
        return self.data.size

    @property
    def T(self) -> Transposed:
        return Transposed(self)

    def __repr__(self) -> str:
        return f"QTensor({self._dtype}, shape={self._shape})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InputError("a QTensor cannot become an array without being expanded")
        return (
            np.array(self._plain(), dtype) if isinstance(self._dtype, Plain) else np.asarray(self.dequantize(), dtype)
        )

    def __len__(self) -> int:
        return self._shape[0]

    def __matmul__(self, x: ArrayLike) -> NDArray[np.float32]:
        """Fused for a matrix of weights and real numbers. Anything else is left to NumPy, which expands the weights."""
        if len(self._shape) != 2 or not isinstance(self._dtype, Format) or isinstance(x, Transposed):
            return NotImplemented
        values = np.asarray(x)
        if values.dtype.kind not in "biuf":
            return NotImplemented
        if values.shape[-2:][:1] != self._shape[1:]:
            raise InputError(f"cannot multiply a tensor of shape {self._shape} by x of shape {values.shape}")
        return self.matmul_t(values) if values.ndim < 2 else self.matmul_t(values.swapaxes(-1, -2)).swapaxes(-1, -2)

    def __getitem__(self, index: Any) -> QTensor:
        """Rows, or matrices, chosen as NumPy would choose them. The last axis stays whole, and in blocks."""
        indices = index if isinstance(index, tuple) else (index,)
        blocks = self.data.reshape(*self._shape[:-1], self.data.shape[1])
        if len(indices) == len(self._shape) and isinstance(indices[-1], slice) and indices[-1] == slice(None):
            indices = indices[:-1]
        try:
            if any(one is Ellipsis for one in indices[:-1]):
                raise IndexError("what follows ... would index the columns")
            chosen = blocks[(*indices, slice(None))]
        except IndexError as error:
            raise BadIndexError(f"only whole rows of {self!r} can be taken, or else dequantize it: {error}") from None
        return QTensor(chosen, self.dtype, (*chosen.shape[:-1], self._shape[-1]))

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor, (self.data, str(self._dtype), self._shape)

    def _over(self, floats: NDArray[np.float32]) -> QTensor:
        """A tensor of this shape, which shows whatever is written to that array."""
        return QTensor(floats, "F32", self._shape)

    def _plain(self) -> NDArray[Any]:
        return self.data.view(self.dtype.block[0].base).reshape(self._shape)

    def _format(self) -> Format:
        if not isinstance(self._dtype, Format):
            raise FormatError(f"{self._dtype} tensors can be read, but not computed with")
        return self._dtype

    def _matrix(self) -> Matrix:
        return Matrix.over(self.data, self._format(), self._shape[-1])

    @property
    def _numba_type_(self) -> Any:
        """Numba asks this of an argument that it does not know."""
        format: type = type(self._format())
        return _numba_type(format, len(self._shape), target.current())

    def _bytes(self) -> memoryview:
        """What a file holds."""
        return self.data.ravel().data

    def _present(self) -> QTensor:
        """The tensor with its bytes at hand."""
        return self

    def _release(self) -> None:
        """Say that the bytes will not be needed soon."""

    def dequantize(self, *, threads: int | None = None) -> NDArray[np.float32]:
        if isinstance(self._dtype, Plain):
            return self._plain().astype(np.float32)
        matrix = self._matrix()
        plan = Plan(thread_count(threads))
        out = np.empty((matrix.rows, round_up(matrix.columns, GROUP)), np.float32)
        if out.size:
            expand_rows(plan, matrix, None, out)
            plan.run()
        return np.ascontiguousarray(out[:, : matrix.columns]).reshape(self._shape)

    def dot(self, row: int, x: NDArray[Any]) -> Any:
        """Fused in Numba. This is here, as the next is, so that such a function also runs in plain Python."""
        return self._row(row, x) @ x

    def dequantize_row(self, row: int, out: NDArray[Any]) -> None:
        out[:] = self._row(row, out)

    def _row(self, row: int, beside: NDArray[Any]) -> NDArray[np.float32]:
        data = self.data
        if not 0 <= row < len(data):
            raise BadIndexError("the QTensor has no such row")
        if np.shape(beside) != self._shape[-1:]:
            raise InputError("the array is not as long as a row of the QTensor")
        return QTensor(data[row], self.dtype, self._shape[-1:]).dequantize(threads=1)

    def matmul_t(self, x: ArrayLike, *, exact: bool = False, threads: int | None = None) -> NDArray[np.float32]:
        """`x @ w.T` for `x` of (..., columns). Beside quantized weights, `x` is rounded to int8 unless `exact`."""
        matrix = self._matrix()
        plan = Plan(thread_count(threads))
        values = as_float32(x, "x")
        if len(self._shape) != 2 or values.shape[-1:] != (matrix.columns,):
            raise InputError(f"cannot multiply x of shape {values.shape} by the transpose of shape {self._shape}")
        tokens = values.reshape(prod(values.shape[:-1]), matrix.columns)
        if not (tokens.size and matrix.rows):
            return np.zeros((*values.shape[:-1], matrix.rows), np.float32)
        if matrix.columns % GROUP:
            tokens = np.pad(tokens, [(0, 0), (0, shortfall(matrix.columns, GROUP))])
        out = np.empty((len(tokens), matrix.bands * GROUP), np.float32)
        activations = new_activations(len(tokens), matrix.columns, Forms.read_by(matrix.format, exact))
        prepare(plan, tokens, activations)
        project(plan, "matmul", activations, Runs.even(len(tokens)), [Target(Affine(matrix), out)], exact)
        plan.run()
        return np.ascontiguousarray(out[:, : matrix.rows]).reshape(*values.shape[:-1], matrix.rows)


def from_array(array: NDArray[Any]) -> QTensor:
    """The same numbers, in the type of the same name."""
    name = array.dtype.name.replace("float", "F").replace("int", "I").upper()  # bfloat16 becomes BF16
    if name not in BY_NAME:
        raise InputError(f"GGUF has no tensors of {array.dtype}; convert the array with astype")
    return QTensor(array.astype(array.dtype.newbyteorder("="), copy=False), name, array.shape or (1,))


class Deferred(QTensor):
    """A tensor that is made whenever its bytes are asked for, so that a writer holds one at a time."""

    def __init__(
        self,
        dtype: GgmlDType,
        shape: tuple[int, ...],
        make: Callable[[], QTensor],
        release: Callable[[], None] = lambda: None,
    ) -> None:
        self._dtype = dtype
        self._shape = shape
        self._make = make
        self._release = release  # type: ignore[method-assign]

    def _present(self) -> QTensor:
        made = self._make()
        assert (made.dtype, made.shape) == (self._dtype, self._shape)
        return made

    @property
    def data(self) -> NDArray[np.uint8]:
        return self._present().data

    @property
    def nbytes(self) -> int:
        return prod(self._shape[:-1]) * row_bytes(self.dtype, self._shape[-1])


class Transposed:
    """What `w.T` gives, so that `x @ w.T` is fused."""

    __array_ufunc__ = None  # or NumPy would expand the weights instead of deferring to us

    def __init__(self, tensor: QTensor) -> None:
        self.T = tensor
        self.shape = tensor.shape[::-1]

    def __rmatmul__(self, x: ArrayLike) -> NDArray[np.float32]:
        return self.T.matmul_t(x)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self.T.__array__(dtype, copy).T
