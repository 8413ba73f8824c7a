"""A checkpoint's tensors. Each is read, and changed, only when it is written, so that one is in memory at a time."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from qcandle.errors import FormatError, MissingError, access_error

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON header


@dataclass(frozen=True)
class Weight:
    dtype: str
    shape: tuple[int, ...]
    load: Callable[[], NDArray[Any]]

    @classmethod
    def of(cls, values: Sequence[float] | NDArray[Any]) -> "Weight":
        array = np.asarray(values, np.float32)
        return cls("F32", array.shape, lambda: array)

    @classmethod
    def stacked(cls, parts: Sequence["Weight"]) -> "Weight":
        """Along a new first axis."""
        dtype = parts[0].dtype
        shape = (len(parts), *parts[0].shape)

        def load() -> NDArray[Any]:
            whole = np.empty(shape, DTYPES[dtype])
            for index, part in enumerate(parts):
                whole[index] = part.load()
            return whole

        return cls(dtype, shape, load)

    @classmethod
    def joined(cls, parts: Sequence["Weight"], axis: int = 0) -> "Weight":
        """End to end, in float32."""
        lengths = [part.shape[axis] for part in parts]
        shape = list(parts[0].shape)
        shape[axis] = sum(lengths)

        def load() -> NDArray[Any]:
            whole = np.empty(shape, np.float32)
            for place, part in zip(np.split(whole, np.cumsum(lengths[:-1]), axis), parts, strict=True):
                place[...] = part.load()
            return whole

        return cls("F32", tuple(shape), load)

    def check_unquantized(self, name: str) -> None:
        if self.dtype not in DTYPES:
            raise FormatError(f"cannot convert the {self.dtype} tensor {name!r}: only unquantized checkpoints can be")

    def mapped(self, function: Callable[[NDArray[np.float32]], NDArray[Any]]) -> "Weight":
        """Other values, computed and kept in float32."""
        return Weight("F32", self.shape, lambda: np.asarray(function(self.load().astype(np.float32)), np.float32))

    def scaled(self, factors: NDArray[Any]) -> "Weight":
        """Each index of the first axis by its own factor."""
        column = factors.astype(np.float32).reshape(-1, *[1] * (len(self.shape) - 1))
        return self.mapped(lambda values: np.multiply(values, column, out=values))

    def reshaped(self, *shape: int) -> "Weight":
        if prod(shape) != prod(self.shape):
            raise FormatError(f"its shape is {self.shape}, which cannot become {shape}")
        return Weight(self.dtype, shape, lambda: self.load().reshape(shape))

    def transposed(self) -> "Weight":
        return Weight(self.dtype, self.shape[::-1], lambda: self.load().T)

    def taken(self, indices: Sequence[int] | NDArray[Any], axis: int = 0) -> "Weight":
        if max(indices) >= self.shape[axis]:
            raise FormatError(f"its shape is {self.shape}, which has no index {max(indices)}")
        shape = list(self.shape)
        shape[axis] = len(indices)
        return Weight(self.dtype, tuple(shape), lambda: self.load().take(indices, axis))

    def reordered(self, order: NDArray[Any], axis: int = 0) -> "Weight":
        if len(order) != self.shape[axis]:
            raise FormatError(f"its shape is {self.shape}, where a length of {len(order)} is expected")
        return self.taken(order, axis)


Weights = dict[str, Weight]


def _stored(path: Path, data_start: int, entry: dict[str, Any]) -> Weight:
    shape = tuple(entry["shape"])
    offset = data_start + entry["data_offsets"][0]

    def load() -> NDArray[Any]:
        try:
            return np.fromfile(path, DTYPES[entry["dtype"]], prod(shape), offset=offset).reshape(shape)
        except OSError as error:
            raise access_error("read", path, error) from None

    return Weight(entry["dtype"], shape, load)


def read_weights(path: Path) -> Weights:
    """The library checks the file. It would parse the header again for each tensor, and experts have thousands."""
    if not path.exists():
        raise MissingError(f"{path.parent} has no {path.name}")
    with safe_open(path, "np") as checked, path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
        return {key: _stored(path, _LENGTH_BYTES + length, header[key]) for key in checked.keys()}  # noqa: SIM118
