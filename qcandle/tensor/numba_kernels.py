"""The code behind a `QTensor`'s methods in Numba, traced from its format. Arrays come as addresses."""

import numpy as np

from qcandle.backends.cpu.products.activations import ROUNDED, SPARE_TOKENS, Activations, Forms, put_token
from qcandle.backends.cpu.products.matmul import LONGEST_RUN, WHOLE_TILES
from qcandle.backends.cpu.products.product import BAND, Tiling, multiply_band
from qcandle.integers import ceil_div, round_up
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import fma, total
from qcandle.kernels.memory import CACHE_LINE, local, span, view_at
from qcandle.kernels.vector import Vec
from qcandle.quant.block import Block
from qcandle.quant.format import GROUP, Floats, Format

SCRATCH_BYTES = 4 * GROUP  # for each group of each token, in either form


def _float_at(format: Floats, row: Vec, column: Vec) -> Vec:
    """Floats need not fill their last block."""
    return format.widened(view_at(row, format.block[0].base, (1,))[column])


@kernel
def dot(row: Vec, columns: Vec, x: Vec, result: Vec, /, *, format: Format, dtype: str) -> None:
    """Fused: each group of weights is dequantized in registers, multiplied, and forgotten."""
    blocks = view_at(row, format.block, (1,))
    values = view_at(x, dtype, (1,))
    sums = local(dtype, GROUP)
    sums[:] = 0.0
    for block in loop(columns // format.columns):
        for column, weights in format.runs(Block(blocks[block], 0)):
            lanes = span(column % GROUP, weights.lanes)
            factors = values[span(block * format.columns + column, weights.lanes)]
            sums[lanes] = fma(weights.astype(dtype), factors, sums[lanes])
    answer = Variable(total(sums[:]))
    if isinstance(format, Floats):
        for rest in loop(columns // GROUP * GROUP, columns):
            answer.value = fma(_float_at(format, row, rest).astype(dtype), values[rest], answer.value)
    view_at(result, dtype, (1,))[0] = answer.value


@kernel
def dequantize_row(row: Vec, columns: Vec, out: Vec, /, *, format: Format, dtype: str) -> None:
    blocks = view_at(row, format.block, (1,))
    values = view_at(out, dtype, (1,))
    for block in loop(columns // format.columns):
        for column, weights in format.runs(Block(blocks[block], 0)):
            values[span(block * format.columns + column, weights.lanes)] = weights.astype(dtype)
    if isinstance(format, Floats):
        for rest in loop(columns // GROUP * GROUP, columns):
            values[rest] = _float_at(format, row, rest).astype(dtype)


@kernel
def multiply(
    weights: Vec,
    rows: Vec,
    groups: Vec,
    x: Vec,
    tokens: Vec,
    scratch: Vec,
    out: Vec,
    /,
    *,
    format: Format,
    tiling: Tiling,
) -> None:
    """The tuned product, of up to LONGEST_RUN tokens. `x` has whole groups of columns, and `out` whole bands."""
    per_row = groups * GROUP // format.columns
    blocks = view_at(weights, format.block, (rows, per_row))
    bands = ceil_div(rows, BAND)
    inputs = view_at(x, np.float32, (tokens, groups * GROUP))
    results = view_at(out, np.float32, (tokens, bands * BAND))

    start = round_up(scratch, CACHE_LINE)
    room = tokens + SPARE_TOKENS
    forms = Forms.read_by(format)
    if forms is Forms.ROUNDED:
        activations = Activations(view_at(start, ROUNDED, (groups, room)), None)
    else:
        activations = Activations(None, view_at(start, np.float32, (groups, room, GROUP)))
    for token in loop(tokens):
        put_token(activations, token, inputs)

    totals = local(np.float32, LONGEST_RUN + WHOLE_TILES, BAND)
    for band in loop(bands):
        multiply_band(format, tiling, blocks, band, activations.form(forms), tokens, totals)
        for token in loop(tokens):
            results[token, span(band * BAND, BAND)] = totals[token, :]
