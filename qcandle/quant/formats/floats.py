"""Unquantized weights."""

import numpy as np

from qcandle.kernels.maths import drop_bits, from_half, minimum, nearest_integer, to_half
from qcandle.kernels.vector import Vec, where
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


class F8_E4M3(Floats):
    """A sign, four bits of exponent and three of mantissa. It reaches 448, and all ones beside the sign are NaN."""

    id = 43
    block = layout(values="32u1")

    def widened(self, stored: Vec) -> Vec:
        """Its seven bits, below a half's sign and top bit of exponent, are a 256th of it, even if it is subnormal."""
        moved = stored.astype(np.uint8).view(np.int8).astype(np.int16) << 7  # which leaves the sign in both those bits
        top_bit = (moved + 0x80) & 0x4000  # the sign again, unless seven ones carried into it
        return from_half((moved ^ top_bit).view(np.float16)) * 256.0

    def narrowed(self, x: Vec) -> Vec:
        """Ties go to even, and what is too large to NaN."""
        rebiased = abs(x).view(np.uint32) - (120 << 23)  # exponents count from 127 in a float32, and from 7 here
        normal = minimum(drop_bits(rebiased, 20), 0x7F)
        subnormal = nearest_integer(abs(x) * 512.0).view(np.uint32)
        sign = (x.view(np.uint32) >> 31) << 7
        return (where(abs(x) < 2.0**-6, subnormal, normal) | sign).astype(np.uint8)
