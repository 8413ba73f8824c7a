"""Weights that are -d, 0 or d."""

from itertools import product
from typing import Any

import numpy as np

from qcandle.kernels import target
from qcandle.kernels.memory import View
from qcandle.kernels.vector import Vec
from qcandle.quant.block import Bits, Block, BlockWriter, Index, layout
from qcandle.quant.format import Quantized
from qcandle.quant.formats.k_quants import planes


class TQ2_0(Quantized):
    id = 35
    block = layout(qs="16u4", d="f2")
    columns = 256
    code_range = (0, 3)
    zero = 1
    peak_steps = 1

    def code_bits(self, word: Index) -> list[Bits]:
        return [planes("qs", word, 2)]


class Q2_0(Quantized):
    """The fourth code is 2d. Each byte holds four neighbours."""

    id = 42
    block = layout(d="f2", qs="4u4")
    columns = 64
    code_range = (0, 3)
    zero = 1
    peak_steps = 1

    def code_bits(self, word: Index) -> list[Bits]:
        return [Bits("qs", word // 4, 8 * (word % 4), 2, adjacent=True)]


def _first_digits(packed: Vec, power: Index) -> Vec:
    """Of each word's even bytes, times a power of 3. Their products have room in the odd bytes."""
    even = 0x00FF00FF
    fractions = ((packed & even) * power) & even
    return ((fractions * 3) >> 8) & even


class TQ1_0(Quantized):
    """A byte is a fraction whose base-3 digits are codes: five each in runs of 8 words and 4, and four in the last."""

    id = 34
    block = layout(qs="13u4", d="f2")
    columns = 256
    code_range = (0, 2)
    zero = 1
    peak_steps = 1
    _ELEMENTS = np.concatenate([np.tile(range(8), 5), np.tile(range(8, 12), 5), np.tile(12, 4)])
    _DIGITS = np.concatenate([np.repeat(range(5), 8), np.repeat(range(5), 4), range(4)])

    def codes(self, b: Block, word: Index) -> Vec:
        power = 3 ** self._DIGITS[word]
        packed = b.read("qs", self._ELEMENTS[word])
        if target.current().is_gpu:  # which would give each byte a register
            return _first_digits(packed, power) | (_first_digits(packed >> 8, power) << 8)
        fraction = packed.view(np.uint8) * (np.repeat(power, 4) if power.ndim else power)
        return ((fraction > 85).astype(np.uint8) + (fraction > 170).astype(np.uint8)).view(np.uint32)

    def put_codes(self, out: BlockWriter, codes: View) -> None:
        for element, byte in product(range(self.block["qs"].shape[0]), range(4)):
            words = np.flatnonzero(element == self._ELEMENTS).tolist()
            number: Any = sum(codes[4 * word + byte, :] * 3 ** int(4 - self._DIGITS[word]) for word in words)
            out.put_number((number * 256 + 242) // 243, Bits("qs", element, 8 * byte, 8))  # of 3 ** 5, rounded up


class Q1_0(Quantized):
    """One bit, for -d or d."""

    id = 41
    block = layout(d="f2", qs="4u4")
    columns = 128
    code_range = (0, 2)
    zero = 1

    def codes(self, b: Block, word: Index) -> Vec:
        return b.bytes(Bits("qs", word // 8, 4 * (word % 8), 1, adjacent=True)) << 1
