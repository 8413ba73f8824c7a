"""Blocks of 256 weights, whose groups have small integer multiples of `d` as scales and of `dmin` as offsets."""

from collections.abc import Callable

import numpy as np

from qcandle.kernels import target
from qcandle.kernels.vector import Vec
from qcandle.quant.block import Bits, Block, Index, byte_of, in_byte, layout
from qcandle.quant.format import Quantized


def planes(field: str, word: Index, width: int, run: int = 8) -> Bits:
    """The lowest `width` bits of `run` words hold that many words of codes, the next bits the next, and so on."""
    count = 8 // width
    return Bits(field, word // (run * count) * run + word % run, word // run % count * width, width)


def _multiple(b: Block, bits: Callable[[int], list[Bits]], group: int) -> Vec:
    """Where four groups have their bits a byte apart, a CPU puts them together at once."""
    first = group // 4 * 4
    pieces = tuple(bits(first))
    if target.current().is_gpu or bits(first + 1) != [piece._replace(shift=piece.shift + 8) for piece in pieces]:
        return b.number(*bits(group))
    return byte_of(b.once(pieces, lambda: b.bytes(*pieces)), group % 4)


class KQuant(Quantized):
    columns = 256
    scale_range = (0, 63)  # of the multiples of `d`, and of `dmin`
    scale_zero = 0  # is added to a multiple of `d` to store it

    def scale_bits(self, group: int) -> list[Bits]:
        raise NotImplementedError

    def offset_bits(self, group: int) -> list[Bits]:
        raise NotImplementedError

    def scale(self, b: Block, group: int) -> Vec:
        return b.read("d") * (_multiple(b, self.scale_bits, group) - self.scale_zero).astype(np.float32)

    def offset(self, b: Block, group: int) -> Vec:
        return b.read("dmin") * _multiple(b, self.offset_bits, group).astype(np.float32)


class Q2_K(KQuant):
    id = 10
    block = layout(scales="4u4", qs="16u4", d="f2", dmin="f2")
    code_range = (0, 3)
    group = 16
    has_offset = True
    scale_range = (0, 15)

    def code_bits(self, word: Index) -> list[Bits]:
        return [planes("qs", word, 2)]

    def code_shift(self, group: int) -> int:
        return group // 2 % 4 * 2

    def scale_bits(self, group: int) -> list[Bits]:
        return [in_byte("scales", group, 0, 4)]

    def offset_bits(self, group: int) -> list[Bits]:
        return [in_byte("scales", group, 4, 4)]


class Q3_K(KQuant):
    id = 11
    block = layout(hmask="8u4", qs="16u4", scales="3u4", d="f2")
    code_range = (0, 7)
    zero = 4
    group = 16
    scale_range = (-32, 31)
    scale_zero = 32

    def code_bits(self, word: Index) -> list[Bits]:
        return [planes("qs", word, 2), planes("hmask", word, 1)]

    def scale_bits(self, group: int) -> list[Bits]:
        return [in_byte("scales", group % 8, group // 8 * 4, 4), in_byte("scales", 8 + group % 4, group // 4 * 2, 2)]


class Q4_K(KQuant):
    """Bytes 0-3 of `scales` have the first four 6-bit scales, and 4-7 the offsets. The last four of each keep their
    low nibbles in bytes 8-11, and their top two bits above the first four."""

    id = 12
    block = layout(d="f2", dmin="f2", scales="3u4", qs="32u4")
    code_range = (0, 15)
    has_offset = True

    def code_bits(self, word: Index) -> list[Bits]:
        return [planes("qs", word, 4)]

    def code_shift(self, group: int) -> int:
        return group % 2 * 4

    def scale_bits(self, group: int) -> list[Bits]:
        if group < 4:
            return [in_byte("scales", group, 0, 6)]
        return [in_byte("scales", group + 4, 0, 4), in_byte("scales", group - 4, 6, 2)]

    def offset_bits(self, group: int) -> list[Bits]:
        if group < 4:
            return [in_byte("scales", group + 4, 0, 6)]
        return [in_byte("scales", group + 4, 4, 4), in_byte("scales", group, 6, 2)]


class Q5_K(Q4_K):
    id = 13
    block = layout(d="f2", dmin="f2", scales="3u4", qh="8u4", qs="32u4")
    code_range = (0, 31)

    def code_bits(self, word: Index) -> list[Bits]:
        return [planes("qs", word, 4), planes("qh", word, 1)]

    def code_shift(self, group: int) -> int:
        return 0


class Q6_K(KQuant):
    id = 14
    block = layout(ql="32u4", qh="16u4", scales="4u4", d="f2")
    code_range = (0, 63)
    zero = 32
    group = 16
    scale_range = (-128, 127)
    search_reach = 2.0
    importance_floor = 0.5

    def code_bits(self, word: Index) -> list[Bits]:
        return [planes("ql", word, 4, run=16), planes("qh", word, 2)]

    def scale_bits(self, group: int) -> list[Bits]:
        return [in_byte("scales", group)]

    def scale(self, b: Block, group: int) -> Vec:
        signed = (b.number(*self.scale_bits(group)) << 24) >> 24
        return b.read("d") * signed.astype(np.float32)
