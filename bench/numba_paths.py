"""x @ w.T in Numba, with a QTensor as `w`: with and without a float copy of the weights."""

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from qcandle import QTensor

Floats = NDArray[np.float32]


@njit(parallel=True, fastmath={"reassoc", "contract"})  # or its sums could not use vectors
def material(w: QTensor, x: Floats, buffer: Floats) -> Floats:
    for row in prange(w.shape[0]):
        w.dequantize_row(row, buffer[row])
    out = np.empty((len(x), w.shape[0]), np.float32)
    for row in prange(w.shape[0]):
        for token in range(len(x)):
            total = np.float32(0)
            for column in range(w.shape[1]):
                total += buffer[row, column] * x[token, column]
            out[token, row] = total
    return out


@njit(parallel=True)
def fused(w: QTensor, x: Floats) -> Floats:
    out = np.empty((len(x), w.shape[0]), np.float32)
    for row in prange(w.shape[0]):
        for token in range(len(x)):
            out[token, row] = w.dot(row, x[token])
    return out
