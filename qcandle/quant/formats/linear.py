"""Blocks with one scale `d`, and in the `_1` types their least weight `m`."""

import numpy as np

from qcandle.kernels.control import loop
from qcandle.kernels.memory import View
from qcandle.kernels.vector import Vec
from qcandle.quant.block import Bits, Block, BlockWriter, Index, layout
from qcandle.quant.format import Quantized


def nibbles(word: Index) -> Bits:
    """In each 16 bytes of `qs`, the low nibbles are 16 weights and the high nibbles the next 16."""
    return Bits("qs", word // 8 * 4 + word % 4, word // 4 % 2 * 4, 4)


class Q4_0(Quantized):
    id = 2
    block = layout(d="f2", qs="4u4")
    code_range = (0, 15)
    zero = 8

    def code_bits(self, word: Index) -> list[Bits]:
        return [nibbles(word)]


class Q4_1(Q4_0):
    id = 3
    block = layout(d="f2", m="f2", qs="4u4")
    zero = 0
    has_offset = True

    def offset(self, b: Block, group: int) -> Vec:
        return -b.read("m")


class Q5_0(Quantized):
    id = 6
    block = layout(d="f2", qh="u4", qs="4u4")
    code_range = (0, 31)
    zero = 16

    def code_bits(self, word: Index) -> list[Bits]:
        return [nibbles(word), Bits("qh", 0, 4 * word, 1, adjacent=True)]


class Q5_1(Q5_0):
    id = 7
    block = layout(d="f2", m="f2", qh="u4", qs="4u4")
    zero = 0
    has_offset = True

    def offset(self, b: Block, group: int) -> Vec:
        return -b.read("m")


class Q8_0(Quantized):
    id = 8
    block = layout(d="f2", qs="8u4")
    code_range = (-128, 127)
    peak_steps = 127

    def code_bits(self, word: Index) -> list[Bits]:
        return [Bits("qs", word, 0, 8)]


class Q8_1(Q8_0):
    """`s` is the sum of the weights."""

    id = 9
    block = layout(d="f2", s="f2", qs="8u4")

    def put_sums(self, out: BlockWriter, codes: View, d: Vec) -> None:
        out.put_float("s", d * sum((codes[column, :] for column in range(1, 32)), codes[0, :]).astype(np.float32))


class Q8_K(Q8_0):
    """`sums` are those of each 16 codes."""

    id = 15
    block = layout(d="f4", qs="64u4", sums="16i2")
    columns = 256

    def put_sums(self, out: BlockWriter, codes: View, d: Vec) -> None:
        for run in loop(16):
            out.tile.sums[run, :] = sum(codes[16 * run + column, :] for column in range(16))
