"""Asking for weights before they are needed, a little at a time: prefetches in bursts stall the arithmetic."""

from qcandle.backends.cpu.products.tiles import Tile
from qcandle.integers import ceil_div
from qcandle.kernels.control import Variable, when
from qcandle.kernels.memory import CACHE_LINE
from qcandle.kernels.vector import Vec

# (bytes ahead, level of cache). A core that outruns memory drops some prefetches, so each line is asked for again.
REQUESTS = (24 << 10, 2), (12 << 10, 2), (4 << 10, 1)


class BlockPrefetcher:
    """While one block is read, asks for as many bytes further on. Each word of its codes asks for its share."""

    def __init__(self, tile: Tile, block: Vec, words: int) -> None:
        self._tile = tile
        self._block = block
        self._words = words

    def at_word(self, word: int) -> None:
        size = self._tile.dtype.itemsize
        lines = ceil_div(size, CACHE_LINE)
        for line in range(word * lines // self._words, (word + 1) * lines // self._words):
            self._tile.prefetch(self._block * size + line * CACHE_LINE, REQUESTS)


class PanelPrefetcher:
    """While the first tokens pass over one panel, asks for the blocks of the next."""

    def __init__(self, tile: Tile, capacity: int, steps_per_block: int) -> None:
        self._tile = tile
        self._size = tile.dtype.itemsize
        self._lead = capacity * self._size
        self._stride = ceil_div(self._size, CACHE_LINE * steps_per_block) * CACHE_LINE
        self._done = Variable(0)
        self._end = Variable(0)

    def begin(self, first: Vec, blocks: Vec) -> None:
        self._done.value = first * self._size
        self._end.value = (first + blocks) * self._size

    def step(self) -> None:
        with when(self._done.value < self._end.value):
            for offset in range(0, self._stride, CACHE_LINE):
                self._tile.prefetch(self._done.value + offset, [(self._lead, 2)])
            self._done.value += self._stride
