"""What a storage format must say about itself. Every kernel derives from these few methods."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qcandle.kernels.maths import clip, from_half, rounded
from qcandle.kernels.memory import View
from qcandle.kernels.vector import Vec
from qcandle.quant.block import Bits, Block, BlockWriter, Index

GROUP = 32  # columns that share one scale of the activations


class GgmlDType:
    """How a tensor is stored. It equals its name."""

    id: int
    block: np.dtype[np.void]
    block_size: int  # weights
    importance_floor = 0.15  # of the median, which a quantizer adds to every importance

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def block_bytes(self) -> int:
        return self.block.itemsize

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    def __eq__(self, other: object) -> bool:
        return self.name == (other.name if isinstance(other, GgmlDType) else other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


class Format(GgmlDType):
    """A type that kernels compute with."""

    columns = GROUP  # of one `block`
    group = GROUP  # weights that share a scale: 32 or 16

    def weights(self, b: Block, column: Index) -> Vec:
        """Float32 weights: one column of every row of a tile, or whole words of one group of one row."""
        raise NotImplementedError

    def runs(self, b: Block) -> Iterator[tuple[int, Vec]]:
        """Dequantize one row's block: each group's first column, and its weights."""
        for column in range(0, self.columns, self.group):
            yield column, self.weights(b, column + np.arange(self.group))


class Floats(Format):
    """Kernels take 32 of them as a block, and keep the activations in float32."""

    block_size = 1

    @property
    def block_bytes(self) -> int:
        return self.block[0].base.itemsize

    def weights(self, b: Block, column: Index) -> Vec:
        return self.widened(b.read("values", column))

    def widened(self, stored: Vec) -> Vec:
        return from_half(stored) if stored.dtype == np.float16 else stored

    def narrowed(self, x: Vec) -> Vec:
        return x


class Quantized(Format):
    """weight = scale * (code - zero) - offset, with a scale and an offset for each group of weights."""

    code_range: tuple[int, int]  # signed bytes, if the first is negative
    zero = 0  # or a power of two
    has_offset = False
    peak_steps = 0  # from zero to a block's largest magnitude, where ggml rounds to both sides of zero alike
    search_reach = 1.0  # how many codes past the end of their range a quantizer tries to put the largest weight

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return self.columns

    def code_bits(self, word: Index) -> list[Bits]:
        """Where the block keeps a word's codes, lowest bits first."""
        raise NotImplementedError

    def codes(self, b: Block, word: Index) -> Vec:
        return b.bytes(*self.code_bits(word))

    def code_shift(self, group: int) -> int:
        """For a type without a `zero`: how far up in their bytes a group's codes are, if they are stored whole."""
        return 0

    def scale(self, b: Block, group: int) -> Vec:
        return b.read("d")

    def offset(self, b: Block, group: int) -> Vec:
        raise NotImplementedError

    def nearest(self, x: Vec) -> Vec:
        """For quantizing: the nearest value of `code - zero`, as float32."""
        return rounded(clip(x, *(end - self.zero for end in self.code_range)))

    def code_for(self, x: Vec) -> Vec:
        """What `code_bits` must hold for that."""
        return self.nearest(x).astype(np.int32) + self.zero

    def put_codes(self, out: BlockWriter, codes: View) -> None:
        for word in range(self.columns // 4):
            out.put_bytes([codes[4 * word + byte, :] for byte in range(4)], *self.code_bits(word))

    def put_sums(self, out: BlockWriter, codes: View, d: Vec) -> None:
        """Write the fields that only repeat what the codes say."""

    def weights(self, b: Block, column: Index) -> Vec:
        if isinstance(column, int):
            top = self.codes(b, column // 4) << (24 - 8 * (column % 4))
            codes = ((top.view(np.int32) if self.code_range[0] < 0 else top) >> 24).view(np.int32)
        else:
            words = self.codes(b, column[::4] // 4)
            codes = words.view(np.int8 if self.code_range[0] < 0 else np.uint8).astype(np.int32)
        group = int(np.min(column)) // self.group
        scaled = self.scale(b, group) * (codes - self.zero).astype(np.float32)
        return scaled - self.offset(b, group) if self.has_offset else scaled
