"""Unquantized weights."""

import numpy as np

from qcandle.cpu.vector import Vec
from qcandle.quant.block import Block, Index, layout
from qcandle.quant.format import Floats


class F32(Floats):
    id, block = 0, layout(values="32f4")


class F16(Floats):
    id, block = 1, layout(values="32f2")


class BF16(Floats):
    """The upper half of a float32."""

    id, block = 30, layout(values="32u2")

    def weights(self, b: Block, column: Index) -> Vec:
        return (b.read("values", column) << 16).view(np.float32)
