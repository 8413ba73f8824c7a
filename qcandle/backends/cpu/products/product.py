"""The fused product of one band of 32 weight rows with some tokens.

Each lane of a register is one row, so nothing is summed across lanes. Every path adds a row's groups in the same
order with the same roundings, which is why results do not depend on the number of tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qcandle.backends.cpu.products.activations import WHOLE_GROUP
from qcandle.backends.cpu.products.panels import CodePanel, FloatPanel
from qcandle.backends.cpu.products.tiles import interleave_block, tile_sources
from qcandle.kernels import target
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma, minimum
from qcandle.kernels.memory import CACHE_LINE, Int, View, local, view_at
from qcandle.kernels.packed import Dot, dot_bias
from qcandle.kernels.vector import Vec
from qcandle.quant.block import EACH_BYTE, Block, rows_in, tile_layout
from qcandle.quant.format import GROUP, Format, Quantized

BAND = GROUP  # rows: a band of outputs is one group of the next product's activations
_PREFETCH_BYTES = 4096
# A panel stays in the first level of cache even when a sibling thread takes half. Floats need more, to be long enough.
_PANEL_BYTES = {CodePanel: 12 << 10, FloatPanel: 24 << 10}

_Pace = Callable[[int], None]  # called before each word of a block, to spread prefetches among the arithmetic


def _add_codes(format: Quantized, b: Block, group: int, x: View, totals: View, pace: _Pace) -> None:
    """totals[token, row] += 32 weights of each row . 32 rounded activations of each token"""
    tokens, rows = totals.shape
    parts = GROUP // format.group
    bias = dot_bias(format.code_range)
    zero = format.zero + bias
    sums: list[Vec] = []
    for part in range(parts):
        which = part if parts > 1 else WHOLE_GROUP
        starts = [x[t].biases[which] >> (8 - zero.bit_length()) if zero else 0 for t in range(tokens)]
        dots = [Dot(format.code_range, rows, start) for start in starts]
        for word in range(part * 8 // parts, (part + 1) * 8 // parts):
            pace(8 * group + word)
            codes = format.codes(b, 8 * group + word) ^ (bias * EACH_BYTE)
            for t, dot in enumerate(dots):
                dot.add(codes, x[t].codes[word])
        scale = format.scale(b, parts * group + part)
        exact = [dot.result().astype(np.float32) for dot in dots]
        sums = [fma(exact[t], scale, sums[t]) if sums else exact[t] * scale for t in range(tokens)]
    for t in range(tokens):
        total = fma(sums[t], x[t].scale[()], totals[t, :])
        for part in range(parts * format.has_offset):
            total = fma(format.offset(b, parts * group + part), x[t].sums[part if parts > 1 else WHOLE_GROUP], total)
        totals[t, :] = total


def _add_floats(format: Format, b: Block, x: View, totals: View, pace: _Pace) -> None:
    for column in range(GROUP):
        if column % 4 == 0:
            pace(column // 4)
        weights = format.weights(b, column)
        for t in range(totals.shape[0]):
            totals[t, :] = fma(weights, x[t, column], totals[t, :])


def _add_block(format: Format, b: Block, x: View, totals: View, pace: _Pace) -> None:
    """x: (groups, tokens), from the block's first group on."""
    for group in range(format.columns // GROUP):
        if isinstance(format, Quantized):
            _add_codes(format, b, group, x[group], totals, pace)
        else:
            _add_floats(format, b, x[group], totals, pace)


class _Tile:
    """One tile's blocks: as they are if the matrix was interleaved, or else interleaved one by one into scratch."""

    def __init__(self, weights: View, index: Vec) -> None:
        self.rows = target.current().tile_rows
        self.blocks = weights.shape[1]
        self.dtype = tile_layout(weights.dtype, self.rows)
        self._in_place = rows_in(weights.dtype) == self.rows
        self._start = weights[index if self._in_place else index * self.rows]
        self._sources = [] if self._in_place else tile_sources(weights, index, self.rows)

    def __getitem__(self, block: Vec) -> Block:
        if self._in_place:
            return Block(self._start[block])
        scratch = local(self.dtype)
        interleave_block(self._sources, block, scratch)
        return Block(scratch)

    def prefetch(self, offset: Int, lead: int) -> None:
        """The file's rows are read side by side, so there the whole of the next tile must be on its way."""
        if self._in_place:
            self._start.prefetch(offset + lead)
        else:
            self._start.prefetch(offset + self.blocks * self.dtype.itemsize, level=2)


def _stream(format: Format, tile: _Tile, x: View, out: View, tokens: int) -> None:
    """Few tokens: decode in registers, as the weights stream past."""
    size = tile.dtype.itemsize
    lines = -(-size // CACHE_LINE)
    words = format.columns // 4
    totals = local(np.float32, tokens, tile.rows)

    def prefetch(block: Vec, word: int) -> None:
        for line in range(word * lines // words, (word + 1) * lines // words):
            tile.prefetch(block * size + line * CACHE_LINE, size + _PREFETCH_BYTES)

    for t in range(tokens):
        totals[t, :] = 0
    for block in loop(tile.blocks):
        _add_block(format, tile[block], x.skip(block * (format.columns // GROUP)), totals, partial(prefetch, block))
    for t in range(tokens):
        out[t, : tile.rows] = totals[t, :]


def _by_panels(format: Format, decoded: Any, tile: _Tile, x: View, out: View, count: Vec, tokens: int) -> None:
    """Many tokens: decode a panel of columns once, and run every token against it, `tokens` at a time."""
    groups = format.columns // GROUP
    dtype = tile_layout(decoded.block, tile.rows)
    size = tile.dtype.itemsize
    capacity = max(1, _PANEL_BYTES[type(decoded)] // (groups * dtype.itemsize))  # in blocks
    panel = local(dtype, capacity * groups)
    totals = local(np.float32, tokens, tile.rows)
    # The next panel's weights are fetched a little at each step of the arithmetic.
    stride = (size // groups // CACHE_LINE // ((count + tokens - 1) // tokens) + 1) * CACHE_LINE
    for token in loop(count + tokens - 1):
        out[token, : tile.rows] = 0
    for first in loop(0, tile.blocks, capacity):
        blocks = minimum(capacity, tile.blocks - first)
        fetched = Variable(first * size)
        for block in loop(blocks):
            decoded.fill(panel.skip(block * groups), format, tile[first + block])
        for token in loop(0, count, tokens):
            for t in range(tokens):
                totals[t, :] = out[token + t, : tile.rows]
            for group in loop(blocks * groups):
                for offset in loop(fetched.value, minimum(fetched.value + stride, (first + blocks) * size), CACHE_LINE):
                    tile.prefetch(offset, capacity * size)
                fetched.value += stride
                here = x.skip(first * groups + group, token)
                _add_block(decoded, Block(panel[group]), here, totals, lambda _: None)
            for t in range(tokens):
                out[token + t, : tile.rows] = totals[t, :]


class Tiling(NamedTuple):
    tokens: int  # whose sums are in registers together
    by_panels: bool

    @classmethod
    def best(cls, format: Format, tokens: int, exact: bool) -> "Tiling":
        has_many_registers = target.current().registers == 32
        is_rounded = isinstance(format, Quantized) and not exact
        needs_panels = exact and isinstance(format, Quantized)
        if tokens == 1:
            return cls(1, needs_panels)
        if tokens <= 4 and (has_many_registers or format.columns == GROUP):  # else the unrolled block is too long
            return cls(4, needs_panels)
        if tokens <= 8:
            return cls(4, True)
        return cls((6 if has_many_registers else 3) * (1 if is_rounded else 2), True)


@kernel
def product(
    band: Vec, first: Vec, count: Vec, address: Vec, /, weights: Any, x: Any, *, format: Format, tiling: Tiling
) -> None:
    """Write the totals of `count` tokens from `first` on to `address`, as float32 (tokens, BAND).

    Activations are read, and rubbish is written, up to `tiling.tokens - 1` tokens further.
    """
    rows = target.current().tile_rows
    is_rounded = x.dtype != np.float32
    for part in loop(BAND // rows):
        tile = _Tile(weights, band * (BAND // rows) + part)
        out = view_at(address, np.float32, (1, BAND)).skip(0, part * rows)
        if tiling.by_panels:
            decoded = CodePanel(format) if is_rounded and isinstance(format, Quantized) else FloatPanel()
            _by_panels(format, decoded, tile, x.skip(0, first), out, count, tiling.tokens)
        else:
            _stream(format, tile, x.skip(0, first), out, tiling.tokens)
