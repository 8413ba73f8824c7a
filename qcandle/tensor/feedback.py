"""Rounding in which later columns make up for the errors of earlier ones, as in GPTQ. The blocks stay standard.

A matrix whose weights are off by E has the error E @ x. With H the inputs' second moments, its mean square is the trace
of E @ H @ E.T. Write H as U @ D @ U.T, with U upper triangular with ones on its diagonal: then that is the sum over the
columns of D * (E @ U) ** 2. A column of E @ U is that column's error plus a known mix of the earlier ones, so each is
rounded to a target that cancels the mix, and D takes the place of the importance.
"""

from concurrent.futures import Executor
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from qcandle.quant.format import GROUP, GgmlDType
from qcandle.tensor.qtensor import QTensor
from qcandle.tensor.quantize import encoded_rows

Floats = NDArray[np.float32]
_WEIGHTS_AT_ONCE = 1 << 21  # for each thread
_PANEL = 256  # columns


def _factor_in_place(moments: Floats) -> None:
    """Into the upper triangular R with R @ R.T == moments. NumPy's own would take seven times the memory."""
    for start in reversed(range(0, len(moments), _PANEL)):
        stop = start + _PANEL
        own, later = slice(start, stop), slice(stop, None)
        panel = moments[:stop, own] - moments[:stop, later] @ moments[own, later].T
        corner = np.linalg.cholesky(panel[own][::-1, ::-1])[::-1, ::-1]
        moments[:start, own] = panel[:start] @ np.linalg.inv(corner).T
        moments[own, own] = corner
        moments[later, own] = 0


class Feedback:
    def __init__(self, upper: Floats, importance: Floats) -> None:
        self._upper = upper
        self._importance = importance
        self._carries: dict[int, list[Floats]] = {}

    @classmethod
    def from_moments(cls, moments: Floats) -> Self:
        """They must be positive definite, and are overwritten."""
        _factor_in_place(moments)
        diagonal = np.diagonal(moments).copy()
        moments /= diagonal
        return cls(moments, diagonal**2)

    def squared_error(self, errors: Floats) -> float:
        return float(np.square(errors @ self._upper).sum(axis=0) @ self._importance)

    def _carries_within(self, size: int) -> list[Floats]:
        """For each block of columns, the inverse of its part of U."""
        if size not in self._carries:
            parts = (self._upper[at : at + size, at : at + size] for at in range(0, len(self._upper), size))
            self._carries[size] = [np.linalg.inv(part) for part in parts]
        return self._carries[size]

    def _encoded(self, source: QTensor, format: GgmlDType, rows: slice) -> NDArray[np.uint8]:
        errors = source[rows].dequantize(threads=1)  # a column holds the weights until it has been rounded
        size = format.block_size
        blocks = []
        for index, carry in enumerate(self._carries_within(size)):
            earlier, own = slice(index * size), slice(index * size, (index + 1) * size)
            targets = errors[:, own] + errors[:, earlier] @ self._upper[earlier, own] @ carry
            importance = self._importance[own] / self._importance[own].max()
            blocks.append(encoded_rows(targets, format, importance, 1, carry))
            errors[:, own] -= QTensor(blocks[-1], format, targets.shape).dequantize(threads=1)
        return np.hstack(blocks)

    def quantize(self, matrix: QTensor, format: GgmlDType, pool: Executor, threads: int) -> QTensor:
        """Rows do not depend on one another, so the threads share them out."""
        height, columns = matrix.shape
        self._carries_within(format.block_size)
        step = max(1, min(_WEIGHTS_AT_ONCE // columns, height // threads) // GROUP) * GROUP
        runs = (slice(start, start + step) for start in range(0, height, step))
        return QTensor(
            np.concatenate(list(pool.map(partial(self._encoded, matrix, format), runs))), format, matrix.shape
        )
