"""Noticing that a model's results are not numbers. NumPy would give up the GIL to look."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import FormatError
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import Task, kernel
from qcandle.kernels.maths import any_lane
from qcandle.kernels.memory import span, view_at
from qcandle.kernels.vector import Vec, constant

_LANES = 32


@kernel
def _find(address: Vec, size: Vec, answer: Vec, /) -> None:
    values = view_at(address, np.float32, (size,))
    is_bad = Variable(constant(0, np.int32, _LANES))
    whole = size // _LANES * _LANES
    for start in loop(0, whole, _LANES):
        is_bad.value |= (~(values[span(start, _LANES)] < np.inf)).astype(np.int32)
    for index in loop(whole, size):
        is_bad.value |= (~(values[index] < np.inf)).astype(np.int32)
    view_at(answer, np.int64, (1,))[0] = any_lane(is_bad.value > 0).astype(np.int64)


@cache
def _finder() -> tuple[Task, Callable[..., None]]:
    task = _find()
    return task, task.function(3)


def check_results(results: NDArray[np.float32]) -> None:
    """`results` are contiguous. Minus infinity is allowed, since a bias may ban a token."""
    if not results.size:
        return
    answer = ctypes.c_int64()
    _finder()[1](ctypes.addressof(ctypes.c_char.from_buffer(results.data)), results.size, ctypes.addressof(answer))
    if answer.value:
        raise FormatError(
            "the model's output holds NaN or infinity, so a weight is damaged or far too large; "
            "`qcandle inspect MODEL TENSOR` counts the values of a tensor that are not finite"
        )
