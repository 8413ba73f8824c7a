"""Taking a file's tensors by name. Kernels check nothing, so every shape is checked here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.layers.norm import Norm
from qcandle.backends.cpu.products.matrix import LowRank, Matrix
from qcandle.backends.cpu.products.product import BAND
from qcandle.errors import FormatError
from qcandle.files.adapters import Factors
from qcandle.kernels.memory import Arena
from qcandle.models.config import Config
from qcandle.progress import Progress
from qcandle.quant.formats.plain import Plain
from qcandle.tensor.qtensor import QTensor, from_array

Rows = slice | NDArray[np.int64]


def padded(array: NDArray[Any], axis: int = 0) -> NDArray[Any]:
    """With zeros, to whole bands along one axis."""
    missing = [-length % BAND if index == axis else length for index, length in enumerate(array.shape)]
    return np.concatenate([array, np.zeros(missing, array.dtype)], axis) if missing[axis] else array


@dataclass
class Weights:
    config: Config
    tensors: Mapping[str, QTensor]
    adapters: dict[str, Factors]  # those that no matrix has taken yet
    threads: int
    mmap: bool
    progress: Progress
    _used: set[str] = field(default_factory=set)
    _arena: Arena = field(default_factory=Arena)
    _state_floats: int = 0

    def __post_init__(self) -> None:
        self._done = 0
        self._total = sum(tensor.nbytes for tensor in self.tensors.values())

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise FormatError(f"the file has no tensor {name!r}")
        if not all(self.tensors[name].shape):
            raise FormatError(f"tensor {name!r} is empty")
        return self.tensors[name].shape

    def _take(self, name: str, *shape: int) -> QTensor:
        if self.shape(name) != shape:
            raise FormatError(f"tensor {name!r} has the shape {self.shape(name)}, but the model needs {shape}")
        tensor = self.tensors[name]
        self._done += 0 if name in self._used else tensor.nbytes
        self._used.add(name)
        self.progress("load", self._done, self._total)
        return from_array(tensor.dequantize()) if isinstance(tensor.dtype, Plain) else tensor

    def array(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._take(name, *shape).dequantize(threads=1)

    def bias(self, name: str, length: int) -> NDArray[np.float32] | None:
        return padded(self.array(f"{name}.bias", length)) if f"{name}.bias" in self else None

    def norm(self, name: str, width: int) -> Norm:
        weight = padded(self.array(f"{name}.weight", width))
        bias = self.bias(name, width)
        centered = self.config.layer_norm or None
        return Norm(weight, bias, width, self.config.norm_epsilon, centered)

    def head_norm(self, name: str, size: int) -> Norm:
        return Norm(self.array(f"{name}.weight", size), None, size, self.config.norm_epsilon, None)

    def ready(self, matrix: Matrix) -> Matrix:
        return matrix if self.mmap else matrix.interleaved(self._arena, self.threads)

    def table(self, name: str, rows: int, columns: int) -> Matrix:
        """A matrix whose rows are only looked up, so it stays in the file."""
        return self._take(f"{name}.weight", rows, columns)._matrix()

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        """With its bias and its adapters, if it has any."""
        return self.parts(name, rows, columns, slice(None))[0]

    def stacked(self, name: str, heights: list[int], columns: int) -> list[Matrix]:
        """Matrices that the file keeps one above the other."""
        ends = np.cumsum(heights).tolist()
        return self.parts(name, ends[-1], columns, *(slice(end - h, end) for end, h in zip(ends, heights, strict=True)))

    def parts(self, name: str, rows: int, columns: int, *choices: Rows) -> list[Matrix]:
        tensor = self._take(f"{name}.weight", rows, columns)
        bias = self.bias(name, rows)
        factors = self.adapters.pop(f"{name}.weight", None)
        matrices = []
        a = factors and from_array(factors.a)._matrix().interleaved(self._arena, self.threads)
        for chosen in choices:
            matrix = replace(
                self.ready(tensor[chosen]._matrix()), bias=None if bias is None else padded(bias[:rows][chosen])
            )
            if factors and a:
                b = padded(factors.b[chosen]).reshape(matrix.bands, BAND, -1).swapaxes(1, 2)
                matrix = replace(matrix, update=LowRank(a, np.ascontiguousarray(b)))
            matrices.append(matrix)
        if not self.mmap:
            tensor._release()
        return matrices

    def experts(self, name: str, rows: int, columns: int) -> Matrix:
        """From one tensor `name_exps`, or from the older `name.0`, `name.1` and so on."""
        count = self.config.experts
        if f"{name}_exps.weight" in self:
            sources = [self._take(f"{name}_exps.weight", count, rows, columns)]
        else:
            sources = [self._take(f"{name}.{expert}.weight", rows, columns) for expert in range(count)]
        alike = sources if len({s.dtype for s in sources}) == 1 else [from_array(s.dequantize()) for s in sources]
        data = alike[0].data if len(alike) == 1 else np.concatenate([source.data for source in alike])
        data = padded(data.reshape(count, rows, -1), axis=1)
        whole = QTensor(data, alike[0].dtype, (count * data.shape[1], columns))
        matrix = self.ready(replace(whole._matrix(), rows=rows, experts=count))
        for source in [] if self.mmap else sources:
            source._release()
        return matrix

    def reserve_state(self, floats: int) -> int:
        """Where that many floats of recurrent state will be in every context."""
        start = self._state_floats
        self._state_floats = self._state_floats + floats + -floats % BAND
        return start

    def finish(self) -> None:
        layers = len(self.config.layers)
        drafting = "|".join(str(index) for index in range(layers, layers + self.config.draft_layers))
        if unused := [
            name for name in self.tensors if name not in self._used and not re.match(rf"blk\.({drafting})\.", name)
        ]:
            names = ", ".join(map(repr, unused[:3]))
            raise FormatError(f"{len(unused)} of the tensors have no place in this architecture: {names}")
        if self.adapters:
            raise FormatError(f"an adapter changes {next(iter(self.adapters))!r}, which cannot be adapted")
