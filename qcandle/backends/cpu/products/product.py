"""The fused product of one band of 32 weight rows with some tokens.

Each lane of a register is one row, so nothing is summed across lanes. Every path adds a row's groups in the same
order with the same roundings, which is why results do not depend on the number of tokens.
"""

from typing import Any, NamedTuple

import numpy as np

from qcandle.backends.cpu.products.activations import WHOLE_GROUP, FloatGroups, RoundedGroups
from qcandle.backends.cpu.products.panels import CodePanel, FloatPanel
from qcandle.backends.cpu.products.prefetch import BlockPrefetcher, PanelPrefetcher
from qcandle.backends.cpu.products.tiles import Tile
from qcandle.kernels import target
from qcandle.kernels.arguments import Blocks
from qcandle.kernels.control import loop
from qcandle.kernels.dots import dot_bias, dot_needs_unsigned_codes, dots_for, pinned
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma, minimum
from qcandle.kernels.memory import View, local, view_at
from qcandle.kernels.vector import Vec
from qcandle.quant.block import EACH_BYTE, Block, tile_layout
from qcandle.quant.format import GROUP, Format, Quantized

BAND = GROUP  # rows: a band of outputs is one group of the next product's activations
# A panel stays in the first level of cache even when a sibling thread takes half. Floats need more, to be long enough.
_PANEL_BYTES = {CodePanel: 12 << 10, FloatPanel: 24 << 10}
_WORDS = GROUP // 4  # of codes, in a group


def _dot_start(x: View, which: int, zero: int) -> Vec | int:
    """-zero * the sum of the activations' codes. Their `biases` have that for a zero of 128."""
    if not zero:
        return 0
    halvings = (128 // zero).bit_length() - 1
    return x.biases[which] >> halvings


def _add_codes(format: Quantized, b: Block, group: int, x: View, totals: View, ahead: BlockPrefetcher | None) -> None:
    """totals[token, row] += 32 weights of each row . 32 rounded activations of each token"""
    tokens, rows = totals.shape
    parts = GROUP // format.group  # that have scales of their own
    which_sums = range(parts) if parts > 1 else [WHOLE_GROUP]
    bias = dot_bias(format.code_range)
    sums: list[Vec] = []
    for part, which in enumerate(which_sums):
        starts = [_dot_start(x[t], which, format.zero + bias) for t in range(tokens)]
        dots = dots_for(format.code_range, rows, starts, [x[t].codes for t in range(tokens)])
        # VNNI takes any unsigned byte, so codes can stay where they are stored: LLVM cancels the two shifts.
        lift = format.code_shift(parts * group + part) if dot_needs_unsigned_codes() else 0
        assert not lift or (not format.zero and format.code_range[1] << lift <= 0xFF)
        for word in range(part * _WORDS // parts, (part + 1) * _WORDS // parts):
            if ahead:
                ahead.at_word(_WORDS * group + word)
            dots.add((format.codes(b, _WORDS * group + word) ^ (bias * EACH_BYTE)) << lift, word)
        scale = format.scale(b, parts * group + part)
        exact = dots.floats(lift)
        sums = [pinned(fma(exact[t], scale, sums[t]) if sums else exact[t] * scale) for t in range(tokens)]
    for t in range(tokens):
        total = fma(sums[t], x[t].scale[()], totals[t, :])
        if format.has_offset:
            for part, which in enumerate(which_sums):
                total = fma(format.offset(b, parts * group + part), x[t].sums[which], total)
        totals[t, :] = pinned(total)


def _add_floats(format: Format, b: Block, x: View, totals: View, ahead: BlockPrefetcher | None) -> None:
    for column in range(GROUP):
        if ahead and column % 4 == 0:
            ahead.at_word(column // 4)
        weights = format.weights(b, column)
        for t in range(totals.shape[0]):
            totals[t, :] = fma(weights, x[t, column], totals[t, :])


def _add_block(format: Format, b: Block, x: View, totals: View, ahead: BlockPrefetcher | None = None) -> None:
    """x: (groups, tokens), from the block's first group on."""
    for group in range(format.columns // GROUP):
        if isinstance(format, Quantized):
            _add_codes(format, b, group, x[group], totals, ahead)
        else:
            _add_floats(format, b, x[group], totals, ahead)


def _stream(format: Format, tile: Tile, x: View, out: View, tokens: int) -> None:
    """Few tokens: decode in registers, as the weights stream past."""
    totals = local(np.float32, tokens, tile.rows)
    for t in range(tokens):
        totals[t, :] = 0
    for block in loop(tile.blocks):
        ahead = BlockPrefetcher(tile, block, words=format.columns // 4)
        _add_block(format, tile[block], x.skip(block * (format.columns // GROUP)), totals, ahead)
    for t in range(tokens):
        out[t, : tile.rows] = totals[t, :]


def _by_panels(format: Format, decoded: Any, tile: Tile, x: View, out: View, count: Vec, tokens: int) -> None:
    """Many tokens: decode a panel of columns once, and run every token against it, `tokens` at a time."""
    groups = format.columns // GROUP
    dtype = tile_layout(decoded.block, tile.rows)
    capacity = max(1, _PANEL_BYTES[type(decoded)] // (groups * dtype.itemsize))  # in blocks
    panel = local(dtype, capacity * groups)
    totals = local(np.float32, tokens, tile.rows)
    ahead = PanelPrefetcher(tile, capacity, steps_per_block=groups * 2)
    for token in loop(count + tokens - 1):
        out[token, : tile.rows] = 0
    for first in loop(0, tile.blocks, capacity):
        blocks = minimum(capacity, tile.blocks - first)
        ahead.begin(first, blocks)
        for block in loop(blocks):
            decoded.fill(panel.skip(block * groups), format, tile[first + block])
        for token in loop(0, count, tokens):
            for t in range(tokens):
                totals[t, :] = out[token + t, : tile.rows]
            for group in loop(blocks * groups):
                ahead.step()
                _add_block(decoded, Block(panel[group]), x.skip(first * groups + group, token), totals)
            for t in range(tokens):
                out[token + t, : tile.rows] = totals[t, :]


class _TileSizes(NamedTuple):
    """In tokens."""

    streamed: tuple[int, ...]
    on_panels: int


def _tile_sizes(format: Format, is_rounded: bool) -> _TileSizes:
    """Floats need no integer sums beside their totals, so more tokens fit."""
    chosen = target.current()
    if is_rounded and chosen.family == "aarch64":  # where activations take registers too
        return _TileSizes(streamed=(1, 2) if format.columns > GROUP else (1, 2, 4), on_panels=4)
    if chosen.registers == 32:
        return _TileSizes(streamed=(1, 2, 3, 4, 6, 8), on_panels=6 if is_rounded else 12)
    if is_rounded:
        return _TileSizes(streamed=(1, 2, 3, 4), on_panels=3)
    return _TileSizes(streamed=(1, 2, 3, 4, 6), on_panels=6)


class Tiling(NamedTuple):
    tokens: int  # whose sums are in registers together
    by_panels: bool

    @classmethod
    def best(cls, format: Format, tokens: int, exact: bool) -> "Tiling":
        is_quantized = isinstance(format, Quantized)
        streamed, on_panels = _tile_sizes(format, is_rounded=is_quantized and not exact)
        for size in streamed:
            if tokens <= size:
                return cls(size, by_panels=is_quantized and exact)
        return cls(on_panels, by_panels=True)


def multiply_band(format: Format, tiling: Tiling, weights: View, band: Vec, x: View, count: Vec, out: View) -> None:
    """Inside a kernel: out[token] = the band's rows . x[:, token], for `count` tokens. `out` is (tokens, BAND).

    Activations are read, and rubbish is written, up to `tiling.tokens - 1` tokens further.
    """
    rows = target.current().tile_rows
    is_rounded = x.dtype != np.float32
    for part in loop(BAND // rows):
        tile = Tile(weights, band * (BAND // rows) + part)
        if tiling.by_panels:
            decoded = CodePanel(format) if is_rounded and isinstance(format, Quantized) else FloatPanel()
            _by_panels(format, decoded, tile, x, out.skip(0, part * rows), count, tiling.tokens)
        else:
            _stream(format, tile, x, out.skip(0, part * rows), tiling.tokens)


@kernel
def product(
    band: Vec,
    first: Vec,
    count: Vec,
    address: Vec,
    /,
    weights: Blocks,
    x: RoundedGroups | FloatGroups,
    *,
    format: Format,
    tiling: Tiling,
) -> None:
    """`multiply_band`, of the tokens from `first` on, to `address`."""
    multiply_band(format, tiling, weights, band, x.skip(0, first), count, view_at(address, np.float32, (1, BAND)))
