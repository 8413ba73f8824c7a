"""The left side of a product, in the forms that the kernels read."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.plan import Plan
from qcandle.integers import ceil_div
from qcandle.kernels.control import loop, when
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fold, largest, maximum, minimum, nearest_integer
from qcandle.kernels.memory import Int, span
from qcandle.kernels.vector import Vec, concatenate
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
_SPARE_TOKENS = 13  # a register tile may reach past the last token
_TOKENS_IN_UNIT = 8


class Activations(NamedTuple):
    """Consumers say which forms they need as they are recorded; the producer looks when it runs."""

    rounded: Any  # (groups, tokens) of ROUNDED
    floats: Any  # (groups, tokens, 32)
    needed: Any  # (2,): whether `rounded` is, and whether `floats` is

    @property
    def tokens(self) -> Any:
        return self.rounded.shape[1]

    def form_for(self, format: Format) -> NDArray[Any]:
        is_rounded = isinstance(format, Quantized)
        self.needed[0 if is_rounded else 1] = 1
        return self.rounded if is_rounded else self.floats


def groups_in(columns: int) -> int:
    return ceil_div(columns, GROUP)


def activations(plan: Plan, name: str, tokens: int, columns: int) -> Activations:
    shape = groups_in(columns), 1 if tokens == 1 else (tokens + _SPARE_TOKENS) | 1  # odd, to spread over cache sets
    rounded = plan.scratch(name, ROUNDED, *shape)
    floats = plan.scratch(name, np.float32, *shape, GROUP)
    return Activations(rounded[:, :tokens], floats[:, :tokens], np.zeros(2, np.int64))


def float_rows(plan: Plan, name: Any, tokens: int, columns: int) -> NDArray[np.float32]:
    """Float32 (tokens, columns), padded with zeros to whole groups."""
    stride = groups_in(columns) * GROUP + 16  # an odd number of cache lines, to spread over cache sets
    return plan.scratch(name, np.float32, tokens, stride)[:, :-16]


def put_group(out: Activations, group: Int, token: Int, values: Vec) -> None:
    """Inside a kernel: store 32 float32 values in the forms that are needed."""
    with when(out.needed[0] > 0):
        peak = maximum(1e-30, largest(abs(values).view(np.int32)).view(np.float32))  # as an integer, a NaN is largest
        codes = nearest_integer(values * (127.0 / peak))
        halves = [fold(half, Vec.__add__) for half in codes.split(16)]
        sums = concatenate([*halves, *[halves[0] + halves[1]] * 2])
        record = out.rounded[group, token]
        scale = peak * (1 / 127)
        record.codes[:] = codes.astype(np.int8).view(np.int32)
        record.biases[:] = sums * -128
        record.sums[:] = (sums.astype(np.float32) * -scale)[:3]
        record.scale[()] = scale
    with when(out.needed[1] > 0):
        out.floats[group, token, span(0, GROUP)] = values


def token_units(tokens: int) -> int:
    return ceil_div(tokens, _TOKENS_IN_UNIT)


def unit_tokens(unit: Vec, tokens: Vec) -> tuple[Vec, Vec]:
    return unit * _TOKENS_IN_UNIT, minimum((unit + 1) * _TOKENS_IN_UNIT, tokens)


@kernel
def _prepare(unit: Vec, /, x: Any, out: Activations) -> None:
    for token in loop(*unit_tokens(unit, out.tokens)):
        for group in loop(out.rounded.shape[0]):
            put_group(out, group, token, x[token, span(group * GROUP, GROUP)])


def prepare(plan: Plan, x: NDArray[np.float32]) -> Activations:
    """`x` is (tokens, whole groups of columns)."""
    out = activations(plan, "prepared", *x.shape)
    plan.add("round activations", (_prepare(x, out), token_units(len(x))))
    return out
