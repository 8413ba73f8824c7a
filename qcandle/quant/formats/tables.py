"""Formats whose four bits pick one of 16 unevenly spaced levels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from qcandle.kernels.packed import look_up
from qcandle.kernels.vector import Vec, constant, where
from qcandle.quant.block import Bits, Block, Index, in_byte, layout
from qcandle.quant.format import Quantized
from qcandle.quant.formats.k_quants import KQuant, planes
from qcandle.quant.formats.linear import nibbles

_FP4_MAGNITUDES = (0, 1, 2, 3, 4, 6, 8, 12)


def _pick(x: Vec, levels: Sequence[int], choices: Sequence[int]) -> Vec:
    """The choice that goes with the nearest level."""
    picked = constant(choices[0], np.float32)
    for (below, above), choice in zip(pairwise(levels), choices[1:], strict=True):
        picked = where(x > (below + above) / 2, choice, picked)
    return picked


class Tabulated(Quantized):
    levels: tuple[int, ...]

    def code_bits(self, word: Index) -> list[Bits]:
        return [nibbles(word)]

    def codes(self, b: Block, word: Index) -> Vec:
        return look_up(self.levels, super().codes(b, word))


class IQ4_NL(Tabulated):
    id = 20
    block = layout(d="f2", qs="4u4")
    code_range = (-127, 113)
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    search_reach = 24.0
    importance_floor = 0.8

    def nearest(self, x: Vec) -> Vec:
        return _pick(x, self.levels, self.levels)

    def code_for(self, x: Vec) -> Vec:
        return _pick(x, self.levels, range(16)).astype(np.int32)


class IQ4_XS(KQuant, IQ4_NL):
    id = 23
    block = layout(d="f2", scales_h="u2", scales_l="u4", qs="32u4")
    scale_range = (-32, 31)
    scale_zero = 32

    def scale_bits(self, group: int) -> list[Bits]:
        return [Bits("scales_l", 0, 4 * group, 4), Bits("scales_h", 0, 2 * group, 2)]


class FP4(Tabulated):
    """Floats of four bits, doubled to make them integers. The scales are halved to match."""

    code_range = (4, 28)
    zero = 16
    levels = tuple(16 + sign * doubled for sign in (1, -1) for doubled in _FP4_MAGNITUDES)

    def nearest(self, x: Vec) -> Vec:
        magnitude = _pick(abs(x), _FP4_MAGNITUDES, _FP4_MAGNITUDES)
        return where(x < 0.0, -magnitude, magnitude)

    def code_for(self, x: Vec) -> Vec:
        code = _pick(abs(x), _FP4_MAGNITUDES, range(8)).astype(np.int32)
        return where((x < 0.0) & (code > 0), code + 8, code)


class MXFP4(FP4):
    """The scale is 2 ** (e - 127)."""

    id = 39
    block = layout(e="u1", qs="4u4")

    def scale(self, b: Block, group: int) -> Vec:
        return self.scale_for(b.read("e"))

    def scale_for(self, e: Vec) -> Vec:
        return where(e < 2, (e + 1) << 21, (e - 1) << 23).view(np.float32)


class NVFP4(FP4):
    """Each 16 weights have a scale with four bits of exponent and three of mantissa, and 8 bytes of nibbles."""

    id = 40
    block = layout(d="u4", qs="8u4")
    columns = 64
    group = 16

    def code_bits(self, word: Index) -> list[Bits]:
        return [planes("qs", word, 4, run=2)]

    def scale(self, b: Block, group: int) -> Vec:
        bits = b.number(in_byte("d", group))
        magnitude = bits & 0x7F
        normal = ((magnitude + (119 << 3)) << 20).view(np.float32)
        return where(bits.equals(0x7F), 0.0, where(magnitude < 8, magnitude.astype(np.float32) * 2.0**-10, normal))
