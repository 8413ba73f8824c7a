"""Unquantized weights."""

import numpy as np

from qcandle.kernels.maths import drop_bits, to_half
from qcandle.kernels.vector import Vec
from qcandle.quant.block import layout
from qcandle.quant.format import Floats


class F32(Floats):
    id = 0
    block = layout(values="32f4")


class F16(Floats):
    id = 1
    block = layout(values="32f2")

    def narrowed(self, x: Vec) -> Vec:
        return to_half(x)


class BF16(Floats):
    """The upper half of a float32."""

    id = 30
    block = layout(values="32u2")

    def widened(self, stored: Vec) -> Vec:
        return (stored.astype(np.uint32) << 16).view(np.float32)

    def narrowed(self, x: Vec) -> Vec:
        return drop_bits(x.view(np.uint32), 16).astype(np.uint16)
