"""The left side of a product, in the forms that the kernels read."""

from collections.abc import Sized
from enum import Flag, auto
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.counts import Count
from qcandle.backends.cpu.plan import Plan
from qcandle.integers import ceil_div, round_up
from qcandle.kernels.arguments import Array, Rows
from qcandle.kernels.control import loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fold, largest, maximum, minimum, nearest_integer
from qcandle.kernels.memory import Int, span, zeros
from qcandle.kernels.vector import Vec, concatenate, constant, where
from qcandle.quant.format import GROUP, Format, Quantized

# One group of one token, in one cache line. Sums are of the first 16 codes, the last 16, and all 32.
ROUNDED = np.dtype(
    [
        ("codes", "i4", 8),  # 32 int8
        ("biases", "i4", 4),  # -128 * sum: the dot product with a weight code of -128
        ("sums", "f4", 3),  # -scale * sum
        ("scale", "f4"),
    ]
)
WHOLE_GROUP = 2
SPARE_TOKENS = 13  # a register tile may reach past the last token
_TOKENS_IN_UNIT = 8
_LEAST_COLUMNS = 512  # that are worth another thread's while

RoundedGroups = Annotated[Any, Array(ROUNDED, 2)]  # (groups, tokens)
FloatGroups = Annotated[Any, Array(np.float32, 3)]  # (groups, tokens, 32)


class Forms(Flag):
    ROUNDED = auto()
    FLOATS = auto()

    @classmethod
    def read_by(cls, format: Format, exact: bool = False) -> "Forms":
        return cls.ROUNDED if isinstance(format, Quantized) and not exact else cls.FLOATS


class Activations(NamedTuple):
    """In one form or in both, as its readers need."""

    rounded: RoundedGroups | None
    floats: FloatGroups | None

    @property
    def _either(self) -> Any:
        return self.floats if self.rounded is None else self.rounded

    @property
    def groups(self) -> Any:
        return self._either.shape[0]

    @property
    def tokens(self) -> Any:
        return self._either.shape[1]

    def form(self, form: Forms) -> Any:
        return self.rounded if form is Forms.ROUNDED else self.floats


def new_activations(tokens: int, columns: int, forms: Forms) -> Activations:
    groups = ceil_div(columns, GROUP)
    room = 1 if tokens == 1 else (tokens + SPARE_TOKENS) | 1  # odd, to spread over cache sets
    return Activations(
        rounded=zeros(ROUNDED, groups, room)[:, :tokens] if Forms.ROUNDED in forms else None,
        floats=zeros(np.float32, groups, room, GROUP)[:, :tokens] if Forms.FLOATS in forms else None,
    )


def new_rows(tokens: int, columns: int) -> NDArray[np.float32]:
    """(tokens, whole groups of columns). Every kernel leaves zeros in the columns that are only padding."""
    stride = round_up(columns, GROUP) + 16  # an odd number of cache lines, to spread over cache sets
    return zeros(np.float32, tokens, stride)[:, :-16]


def without_padding(values: Vec, column: Vec, width: Vec) -> Vec:
    """Inside a kernel: the group that starts at `column`, with zeros from `width` on."""
    return where(constant(np.arange(GROUP), np.int32) < (width - column).astype(np.int32), values, 0.0)


def put_group(out: Activations, group: Int, token: Int, values: Vec) -> None:
    """Inside a kernel: store 32 float32 values in each form."""
    if out.rounded is not None:
        peak = maximum(1e-30, largest(abs(values).view(np.int32)).view(np.float32))  # as an integer, a NaN is largest
        codes = nearest_integer(values * (127.0 / peak))
        first, second = (fold(half, Vec.__add__) for half in codes.split(16))
        sums = concatenate([first, second, first + second, first + second])
        record = out.rounded[group, token]
        scale = peak * (1 / 127)
        record.codes[:] = codes.astype(np.int8).view(np.int32)
        record.biases[:] = sums * -128
        record.sums[:] = (sums.astype(np.float32) * -scale)[:3]
        record.scale[()] = scale
    if out.floats is not None:
        out.floats[group, token, span(0, GROUP)] = values


def token_units(tokens: int) -> int:
    return ceil_div(tokens, _TOKENS_IN_UNIT)


def column_parts(tokens: int, width: int, threads: int) -> int:
    """Tokens that would be one unit are shared among threads by their columns."""
    return max(1, min(threads, width // _LEAST_COLUMNS)) if tokens <= _TOKENS_IN_UNIT else 1


def units_of(rows: Sized) -> Count:
    """For a kernel that takes them through `unit_tokens`, however many they are in each step."""
    return Count.of(rows).map(token_units)


def unit_tokens(unit: Vec, tokens: Vec) -> tuple[Vec, Vec]:
    return unit * _TOKENS_IN_UNIT, minimum((unit + 1) * _TOKENS_IN_UNIT, tokens)


def put_token(out: Activations, token: Vec, x: Rows) -> None:
    for group in loop(out.groups):
        put_group(out, group, token, x[token, span(group * GROUP, GROUP)])


@kernel
def _prepare(unit: Vec, /, x: Rows, out: Activations) -> None:
    for token in loop(*unit_tokens(unit, x.shape[0])):
        put_token(out, token, x)


def prepare(plan: Plan, x: Rows, out: Activations) -> None:
    """`x` is (tokens, whole groups of columns)."""
    plan.add("round activations", (_prepare(x, out), units_of(x)))
