"""Taking a file's tensors by name. Kernels check nothing, so every shape is checked here."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.memory import Arena
from qcandle.errors import FormatError
from qcandle.nn.norm import Norm
from qcandle.progress import Progress
from qcandle.quant.format import GROUP
from qcandle.quant.matrix import Matrix
from qcandle.quant.tensor import QTensor


class Weights:
    def __init__(self, tensors: Mapping[str, QTensor], *, threads: int, mmap: bool, progress: Progress) -> None:
        self._tensors, self._threads, self._mmap, self._progress = tensors, threads, mmap, progress
        self._unused, self._arena = dict.fromkeys(tensors), Arena()
        self._done, self._total = 0, sum(tensor.nbytes for tensor in tensors.values())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise FormatError(f"the file has no tensor {name!r}")
        return self._tensors[name].shape

    def _take(self, name: str, *shape: int) -> QTensor:
        if self.shape(name) != shape:
            raise FormatError(f"tensor {name!r} has the shape {self.shape(name)}, but the metadata implies {shape}")
        self._unused.pop(name, None)
        self._done += self._tensors[name].nbytes
        self._progress("load", self._done, self._total)
        return self._tensors[name]

    def vector(self, name: str, length: int) -> NDArray[np.float32]:
        """Padded with zeros to whole groups."""
        values = self._take(name, length).dequantize(threads=1)
        return np.concatenate([values, np.zeros(-length % GROUP, np.float32)])

    def norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", width), width, epsilon)

    def matrix(self, name: str, rows: int, columns: int, *, only_looked_up: bool = False) -> Matrix:
        """With its bias, if it has one. A table whose rows are only looked up stays in the file."""
        tensor = self._take(f"{name}.weight", rows, columns)
        matrix = tensor._matrix()
        if not (self._mmap or only_looked_up):
            matrix = matrix.interleaved(self._arena, self._threads)
            tensor._release()
        has_bias = f"{name}.bias" in self and not only_looked_up
        return replace(matrix, bias=self.vector(f"{name}.bias", rows)) if has_bias else matrix

    def finish(self) -> None:
        if self._unused:
            names = ", ".join(map(repr, list(self._unused)[:3]))
            raise FormatError(f"{len(self._unused)} tensors have no place in this architecture, among them {names}")
