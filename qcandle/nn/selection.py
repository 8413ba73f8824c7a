"""The largest few logits. NumPy's partition is slower, and gives up the GIL."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.control import Variable, loop, repeat_while, when
from qcandle.cpu.kernel import kernel
from qcandle.cpu.maths import any_lane, minimum
from qcandle.cpu.memory import span, view_at
from qcandle.cpu.vector import Vec

_STRIDE = 16


@kernel
def _select(address: Vec, size: Vec, /, values: Any, ids: Any) -> None:
    """Keep `values[1:]` sorted, by insertion. Element 0 is an infinity that stops the search."""
    logits, last = view_at(address, np.float32, (size,)), values.shape[0] - 1
    for place in loop(1, last + 1):
        values[place], ids[place] = -np.inf, 0
    for start in loop(0, size, _STRIDE):
        is_worth_a_look = Variable(start + _STRIDE > size)
        with when(~is_worth_a_look.value):
            is_worth_a_look.value = any_lane(logits[span(start, _STRIDE)] > values[last])
        with when(is_worth_a_look.value):
            for token in loop(start, minimum(start + _STRIDE, size)):
                logit = logits[token]
                with when(logit > values[last]):
                    gap = Variable(last)
                    with repeat_while(lambda: logit > values[gap.value - 1]):
                        values[gap.value], ids[gap.value] = values[gap.value - 1], ids[gap.value - 1]
                        gap.value -= 1
                    values[gap.value], ids[gap.value] = logit, token


class Largest:
    """(ids, logits) in descending order, the lower id first among equals. Each call overwrites the last result."""

    def __init__(self, count: int) -> None:
        self._values, self._ids = np.full(count + 1, np.inf, np.float32), np.zeros(count + 1, np.int64)
        self._task = _select(self._values, self._ids)
        self._run = self._task.function(2)

    def __call__(self, logits: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        assert logits.dtype == np.float32
        assert logits.flags.c_contiguous
        self._run(logits.ctypes.data, logits.size)
        return self._ids[1:], self._values[1:]
