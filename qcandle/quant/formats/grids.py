"""Formats in which an index picks 4 or 8 weights at once from a fixed grid. The grids come from gguf-py."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.kernels.maths import count_ones, from_half
from qcandle.kernels.packed import look_up
from qcandle.kernels.tables import gather
from qcandle.kernels.vector import Vec, concatenate
from qcandle.quant.block import EACH_BYTE, Bits, Block, Index, in_byte, layout, spread_bits
from qcandle.quant.format import Quantized

_RANK_SHIFTS = (0, 8, 4, 12, 2, 10, 6, 14)  # in a point's 16 bits, so that `codes` can spread them cheaply


class Gridded(Quantized):
    """Formulas count `point`s, of 4 or 8 weights, and `octet`s, of 8."""

    columns = 256
    point_size = 8

    def point_bits(self, point: int) -> list[Bits]:
        raise NotImplementedError

    def finish(self, b: Block, word: int, ranks: Vec) -> Vec:
        """Codes, from each weight's rank among the grid's values."""
        raise NotImplementedError

    @cached_property
    def grid(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """(the values in ascending order, each point's ranks among them)"""
        import gguf.quants

        source = getattr(gguf.quants, self.name)
        source.init_grid()
        values, ranks = np.unique(source.grid, return_inverse=True)
        return values.astype(int), ranks.reshape(-1, self.point_size)

    @cached_property
    def _packed_ranks(self) -> NDArray[np.uint16]:
        return (self.grid[1] << _RANK_SHIFTS[: self.point_size]).sum(axis=1).astype(np.uint16)

    @property
    def _rank_mask(self) -> int:
        return (1 << (16 // self.point_size)) - 1

    def ranks_of(self, points: Vec) -> list[Vec]:
        packed = gather(self._packed_ranks, points)
        return [(packed >> shift) & self._rank_mask for shift in _RANK_SHIFTS[: self.point_size]]

    def codes(self, b: Block, word: Index) -> Vec:
        if not isinstance(word, int):
            return concatenate([self.codes(b, one) for one in word.tolist()])
        point, half = divmod(word, self.point_size // 4)
        ranks = b.once(("point", point), lambda: gather(self._packed_ranks, b.number(*self.point_bits(point))))
        in_four_bytes = ranks | (ranks << 12)
        return self.finish(b, word, (in_four_bytes >> (2 * half)) & (self._rank_mask * EACH_BYTE))


class Signed(Gridded):
    """The grid has magnitudes, and each octet a byte of signs. A group's scale is an odd multiple of `d * unit`."""

    code_range = (2, 126)
    zero = 64
    unit = 0.125

    def scale_bits(self, group: int) -> Bits:
        return _nibble("scales", group)

    def scale(self, b: Block, group: int) -> Vec:
        d = b.read("d") if self.unit == 1 else b.read("d") * self.unit
        return _odd_multiple(d, b.number(self.scale_bits(group)))

    def sign_bits(self, octet: int) -> Bits:
        """Seven bits stand for eight with an even number of ones."""
        raise NotImplementedError

    def finish(self, b: Block, word: int, ranks: Vec) -> Vec:
        place = self.sign_bits(word // 2)
        signs = b.once(place, lambda: b.number(place).view(np.uint32))
        if word % 2:
            if place.width == 7:
                signs |= count_ones(signs) << 7
            signs >>= 4
        magnitudes = np.resize(self.grid[0], 8)
        is_negative = spread_bits(signs) & EACH_BYTE
        return look_up([*(self.zero + magnitudes), *(self.zero - magnitudes)], ranks | (is_negative << 3))


def _in_short(field: str, short: int, shift: int, width: int) -> Bits:
    return Bits(field, short // 2, 16 * (short % 2) + shift, width)


def _nibble(field: str, index: int) -> Bits:
    return Bits(field, index // 8, 4 * (index % 8), 4)


def _odd_multiple(d: Vec, number: Vec) -> Vec:
    return d * (2 * number + 1).astype(np.float32)


class IQ2_XXS(Signed):
    """Each 32 weights have a word of four points, and a word of four signs and a scale."""

    id = 16
    block = layout(d="f2", qs="16u4")

    def point_bits(self, point: int) -> list[Bits]:
        return [in_byte("qs", point // 4 * 8 + point % 4)]

    def sign_bits(self, octet: int) -> Bits:
        return Bits("qs", octet // 4 * 2 + 1, 7 * (octet % 4), 7)

    def scale_bits(self, group: int) -> Bits:
        return Bits("qs", 2 * group + 1, 28, 4)


class IQ2_XS(Signed):
    id = 17
    block = layout(d="f2", qs="16u4", scales="2u4")
    group = 16

    def point_bits(self, point: int) -> list[Bits]:
        return [_in_short("qs", point, 0, 9)]

    def sign_bits(self, octet: int) -> Bits:
        return _in_short("qs", octet, 9, 7)


class IQ2_S(IQ2_XS):
    id = 22
    block = layout(d="f2", qs="8u4", signs="8u4", qh="2u4", scales="2u4")

    def point_bits(self, point: int) -> list[Bits]:
        return [in_byte("qs", point), Bits("qh", point // 16, 2 * (point % 16), 2)]

    def sign_bits(self, octet: int) -> Bits:
        return in_byte("signs", octet)


class IQ3_XXS(Signed):
    id = 18
    block = layout(d="f2", qs="16u4", signs_and_scale="8u4")
    point_size = 4
    unit = 0.25

    def point_bits(self, point: int) -> list[Bits]:
        return [in_byte("qs", point)]

    def sign_bits(self, octet: int) -> Bits:
        return Bits("signs_and_scale", octet // 4, 7 * (octet % 4), 7)

    def scale_bits(self, group: int) -> Bits:
        return Bits("signs_and_scale", group, 28, 4)


class IQ3_S(Signed):
    id = 21
    block = layout(d="f2", qs="16u4", qh="2u4", signs="8u4", scales="u4")
    code_range = (1, 31)
    zero = 16
    point_size = 4
    unit = 1

    def point_bits(self, point: int) -> list[Bits]:
        return [in_byte("qs", point), Bits("qh", point // 32, point % 32, 1)]

    def sign_bits(self, octet: int) -> Bits:
        return in_byte("signs", octet)


class IQ1_S(Gridded):
    """The grid has -1, 0 and 1, moved up or down by an eighth. Codes count eighths."""

    id = 19
    block = layout(d="f2", qs="8u4", qh="4u4")
    code_range = (7, 25)
    zero = 16

    def point_bits(self, point: int) -> list[Bits]:
        return [in_byte("qs", point), _in_short("qh", point // 4, 3 * (point % 4), 3)]

    def down_bit(self, octet: int) -> Bits:
        return _in_short("qh", octet // 4, 15, 1)

    def finish(self, b: Block, word: int, ranks: Vec) -> Vec:
        place = self.down_bit(word // 2)
        lowest = b.once(place, lambda: b.number(place) * (-2 * EACH_BYTE) + 9 * EACH_BYTE)
        return (ranks << 3) + lowest.view(np.uint32)

    def scale(self, b: Block, group: int) -> Vec:
        return _odd_multiple(b.read("d") * 0.125, b.number(_in_short("qh", group, 12, 3)))


class IQ1_M(IQ1_S):
    """`d` is scattered over the top nibbles of the four 16-bit numbers in `scales`."""

    id = 29
    block = layout(qs="8u4", qh="4u4", scales="2u4")
    group = 16

    def point_bits(self, point: int) -> list[Bits]:
        return [in_byte("qs", point), _nibble("qh", point)._replace(width=3)]

    def down_bit(self, octet: int) -> Bits:
        return Bits("qh", octet // 8, 4 * (octet % 8) + 3, 1)

    def scale(self, b: Block, group: int) -> Vec:
        pieces = [_in_short("scales", short, 12, 4) for short in range(4)]
        d = b.once("d", lambda: from_half(b.number(*pieces).astype(np.uint16).view(np.float16)) * 0.125)
        return _odd_multiple(d, b.number(_in_short("scales", group // 4, 3 * (group % 4), 3)))
