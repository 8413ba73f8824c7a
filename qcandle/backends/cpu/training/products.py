"""The two products of the backward pass. Both are `left @ right`, which sums over the rows of `right`.

For the gradient of a layer's input, `right` is its weights, in the file's own blocks. For the gradient of its weights,
`right` is its input and `left` is transposed. Panels of `right` are decoded into cache, where a lane is a column.
"""

from typing import Any, NamedTuple

import numpy as np

from qcandle.backends.cpu.products.matmul import LONGEST_RUN, RUN, RunTable
from qcandle.backends.cpu.products.matrix import Matrix
from qcandle.backends.cpu.products.product import BAND
from qcandle.backends.cpu.training.lowering import AddedLinearBack
from qcandle.backends.cpu.training.step import TrainingStep
from qcandle.backends.cpu.training.tiles import DEPTH, FloatTiles, PairedRows, PairTiles, tile_height
from qcandle.graph.backward import LinearBack, MatrixGradient
from qcandle.integers import ceil_div, round_up
from qcandle.kernels import target
from qcandle.kernels.arguments import Blocks, Indices, Integer, Rows, Vector
from qcandle.kernels.control import loop, when
from qcandle.kernels.kernel import Subroutine, Task, kernel
from qcandle.kernels.maths import minimum
from qcandle.kernels.memory import View, local, span, view_at
from qcandle.kernels.vector import Vec
from qcandle.quant.block import Block
from qcandle.quant.format import GROUP, Format
from qcandle.quant.formats import named

_PANEL = 8, DEPTH, GROUP  # the widest blocks have 8 groups
_WHOLE_TILES = 24  # a multiple of every register tile's rows
_UNITS_PER_THREAD = 4


@kernel
def _decode(
    first_row: Vec, rows: Vec, first_group: Vec, groups: Vec, address: Vec, /, right: Blocks, *, format: Format
) -> None:
    panel = view_at(address, np.float32, _PANEL)
    in_block = format.columns // GROUP
    for row in loop(rows):
        for group in loop(0, groups, in_block):
            block = (first_group + group) // in_block
            right.at(first_row + row + DEPTH, block).prefetch(size=format.block.itemsize, level=2)
            for column, numbers in format.runs(Block(right[first_row + row, block], 0)):
                panel[group + column // GROUP, row, span(column % GROUP, numbers.lanes)] = numbers


class _Right(NamedTuple):
    decode: Subroutine  # through a pointer, so that the rest is compiled once for all formats
    rows: Integer  # of one expert
    columns: Integer
    groups_in_unit: Integer


class _Result(NamedTuple):
    """out[places[row]] += product[row] * gain"""

    out: Rows
    places: Indices | None
    gain: Vector | None  # for each expert


def _add_to(out: View, sums: Vec, room: Vec) -> None:
    """Only `room` columns are left in the row."""
    with when(room >= sums.lanes):
        out[span(0, sums.lanes)] += sums
    with when(room < sums.lanes):
        spilled = local(np.float32, sums.lanes)
        spilled[:] = sums
        for column in loop(room):
            out[column] += spilled[column]


def _add_group(tiles: FloatTiles | PairTiles, run: View, column: Vec, width: Vec, result: _Result) -> None:
    """What one panel gives to the group of columns from `column` on, for each row of the run."""
    lanes = target.current().tile_rows
    end = run.first[()] + run.count[()]
    gain = None if result.gain is None else result.gain[run.expert[()]]
    for row in loop(run.first[()], end, tile_height()):
        for part in loop(0, minimum(GROUP, width - column), lanes):
            for offset, sums in enumerate(tiles.product(row, end - 1, span(part, lanes))):
                with when(row + offset < end):
                    out = result.out[row + offset if result.places is None else result.places[row + offset]]
                    _add_to(out.skip(column + part), sums if gain is None else sums * gain, width - column - part)


@kernel
def _multiply(
    unit: Vec,
    /,
    left: Rows | PairedRows,
    right: _Right,
    runs: RunTable,
    start: Rows | None,
    result: _Result,
    *,
    transposed: bool,
) -> None:
    """A unit is some groups of columns for one run of rows. Unless `transposed`, `out` begins as `start`, or as 0."""
    all_groups = ceil_div(right.columns, GROUP)
    strips = ceil_div(all_groups, right.groups_in_unit)
    run = runs[unit // strips]
    first, end = run.first[()], run.first[()] + run.count[()]
    first_term = run.expert[()] * round_up(right.rows, BAND)  # each expert's matrix is padded to whole bands
    first_group = unit % strips * right.groups_in_unit
    groups = minimum(right.groups_in_unit, all_groups - first_group)
    if not transposed:
        for row in loop(first, end):
            for group in loop(first_group, first_group + groups):
                columns = span(group * GROUP, GROUP)
                result.out[row, columns] = 0.0 if start is None else start[row, columns]

    panel = local(np.float32, *_PANEL)
    with when(first < end):
        for term in loop(0, right.rows, DEPTH):
            depth = minimum(DEPTH, right.rows - term)
            right.decode(first_term + term, depth, first_group, groups, panel.address)
            for group in loop(groups):
                given = left, term, panel[group], depth
                tiles = FloatTiles(*given, transposed) if left.dtype == np.float32 else PairTiles(*given)
                _add_group(tiles, run, (first_group + group) * GROUP, right.columns, result)


def _right(blocks: Any, format: Format, rows: int, columns: int) -> _Right:
    in_block = format.columns // GROUP  # a unit decodes whole blocks
    fewest = 4 if columns >= 32 * GROUP else 2  # a narrow matrix must still give every thread a strip
    return _Right(_decode(blocks, format=format), rows, columns, groups_in_unit=max(in_block, fewest))


def _strips(right: _Right) -> int:
    return ceil_div(right.columns, right.groups_in_unit * GROUP)


def _even_runs(step: TrainingStep, rows: int, right: _Right) -> RunTable:
    """Enough of them for every thread. No sum depends on where they are cut."""
    count = max(ceil_div(rows, LONGEST_RUN), ceil_div(_UNITS_PER_THREAD * step.plan.threads, _strips(right)))
    length = round_up(ceil_div(rows, count), _WHOLE_TILES)
    return np.array([(0, first, min(length, rows - first)) for first in range(0, rows, length)], RUN)


def _input_task(step: TrainingStep, value: LinearBack, matrix: Matrix, head: int) -> tuple[Task, int]:
    """Without routes, a weight of three axes has a matrix for each head."""
    right = _right(matrix.blocks[head * matrix.rows :], matrix.format, matrix.rows, matrix.columns)
    runs = step[value.routes].runs.table if value.routes else _even_runs(step, step.rows_of(value), right)
    own = slice(head * matrix.columns, None)
    start = step[value.addend][:, own] if isinstance(value, AddedLinearBack) else None
    result = _Result(step[value][:, own], None, step.weights.vectors[value.gain])
    left = step[value.g][:, head * matrix.rows :] if head else step[value.g]
    task = _multiply(left, right, runs, start, result, transposed=False)
    return task, len(runs) * _strips(right)


def input_gradient(step: TrainingStep, value: LinearBack) -> None:
    matrix = step.weights.matrices[value.weight]
    tasks = [_input_task(step, value, matrix, head) for head in range(value.width // matrix.columns)]
    name = "input gradients" if min(matrix.rows, matrix.columns) > GROUP else "adapters, backward"
    step.plan.add(name, *tasks, cost=step.rows_of(value) * matrix.rows * value.width)


def matrix_gradient(step: TrainingStep, value: MatrixGradient) -> None:
    rows, columns = value.parameter.shape
    floats = named("F32")
    assert isinstance(floats, Format)
    right = _right(step[value.x].view(floats.block), floats, step.rows_of(value.x), columns)
    runs = _even_runs(step, rows, right)
    result = _Result(*step.gradient_of(value.parameter), step.weights.vectors[value.gain])
    task = _multiply(step[value.g], right, runs, None, result, transposed=True)
    name = "matrix gradients" if min(rows, columns) > GROUP else "adapters, backward"
    step.plan.add(name, (task, len(runs) * _strips(right)), cost=right.rows * rows * columns)
