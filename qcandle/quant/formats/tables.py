"""Formats whose four bits pick one of 16 unevenly spaced levels."""

from qcandle.cpu.packed import look_up
from qcandle.cpu.vector import Vec
from qcandle.quant.block import Bits, Block, Index, layout
from qcandle.quant.format import Quantized
from qcandle.quant.formats.k_quants import KQuant
from qcandle.quant.formats.linear import nibbles


class Tabulated(Quantized):
    levels: tuple[int, ...]

    def code_bits(self, word: Index) -> list[Bits]:
        return [nibbles(word)]

    def codes(self, b: Block, word: Index) -> Vec:
        return look_up(self.levels, super().codes(b, word))


class IQ4_NL(Tabulated):
    id, block = 20, layout(d="f2", qs="4u4")
    code_range = (-127, 113)
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class IQ4_XS(KQuant, IQ4_NL):
    id, block = 23, layout(d="f2", scales_h="u2", scales_l="u4", qs="32u4")
    scale_zero = 32

    def scale_bits(self, group: int) -> list[Bits]:
        return [Bits("scales_l", 0, 4 * group, 4), Bits("scales_h", 0, 2 * group, 2)]
