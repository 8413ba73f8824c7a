"""Interleaving: from the file's rows to tiles in which each lane of a register is one row."""

from typing import Any

from qcandle.kernels.control import loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import minimum
from qcandle.kernels.memory import View
from qcandle.kernels.packed import transpose_squares
from qcandle.kernels.vector import Vec, concatenate
from qcandle.quant.block import rows_in


def tile_sources(blocks: View, tile: Vec, rows: int) -> list[View]:
    """The file's rows that make up a tile. Past the end of the matrix, the last row is repeated."""
    return [blocks[minimum(tile * rows + row, blocks.shape[0] - 1)] for row in range(rows)]


def interleave_block(sources: list[View], block: Vec, out: View) -> None:
    for name in out.dtype.names or ():
        fields = [getattr(row[block], name) for row in sources]
        target = getattr(out, name)
        done = 0
        count = target.shape[0]
        while done < count:
            most = min(count - done, 16 // target.dtype.itemsize)  # up to 16 bytes of each row
            side = 1 << (most.bit_length() - 1)  # a power of two
            pieces = [field.at(done, 0).run(side) for field in fields]
            for element in transpose_squares([concatenate(pieces[first::side]) for first in range(side)]):
                target[done, :] = element
                done += 1


@kernel
def interleave(tile: Vec, /, blocks: Any, tiles: Any) -> None:
    """blocks: (rows, blocks in a row) in the file's layout; tiles: (tiles, blocks in a row)."""
    sources = tile_sources(blocks, tile, rows_in(tiles.dtype))
    for block in loop(blocks.shape[1]):
        interleave_block(sources, block, tiles[tile, block])
