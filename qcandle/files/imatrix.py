"""llama.cpp's importance matrices: read from GGUF or their older `.dat` form, and written as GGUF."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.files.gguf_reader import MAGIC, read_gguf
from qcandle.files.gguf_writer import save
from qcandle.files.source import Source
from qcandle.files.values import Kind, number, setting

_DATASETS = "imatrix.datasets"
_CHUNKS = "imatrix.chunk_count"


class Sums(NamedTuple):
    """A tensor has one matrix, or one for each expert or head."""

    squares: NDArray[Any]  # (matrices, columns), of the inputs
    counts: NDArray[Any]  # (matrices,), of rows of input


class Imatrix(NamedTuple):
    means: dict[str, NDArray[np.float32]]  # of the squares in each column: flat, one matrix after another
    unseen: dict[str, int]  # how many of a tensor's matrices had no input. Their columns count alike.
    dataset: str
    chunks: int

    def described(self, name: str) -> dict[str, Any]:
        """The keys that tell a quantized file's readers of it."""
        keys = {"file": name, "dataset": self.dataset, "entries_count": len(self.means), "chunks_count": self.chunks}
        typed = {
            key: value if isinstance(value, str) else number(value, Kind.UINT32) for key, value in keys.items() if value
        }
        return {f"quantize.imatrix.{key}": value for key, value in typed.items()}


def write_imatrix(path: Path, sums: Mapping[str, Sums], dataset: str, chunks: int, chunk_size: int) -> None:
    tensors = {}
    for name, (squares, counts) in sorted(sums.items()):
        tensors[f"{name}.in_sum2"] = squares.astype(np.float32)
        tensors[f"{name}.counts"] = counts.astype(np.float32)[:, None]
    sizes = {_CHUNKS: number(chunks, Kind.UINT32), "imatrix.chunk_size": number(chunk_size, Kind.UINT32)}
    save(path, tensors, {"general.type": "imatrix", _DATASETS: [dataset], **sizes})


def read_imatrix(path: Path) -> Imatrix:
    source = Source(path)
    found = _from_gguf(source) if source.pages[:4] == MAGIC else _from_dat(source)
    if not found.means:
        raise source.error("is not an importance matrix")
    return found


def _from_gguf(source: Source) -> Imatrix:
    metadata, tensors = read_gguf(source)
    means = {}
    unseen = {}
    for name in (key.removesuffix(".in_sum2") for key in tensors if key.endswith(".in_sum2")):
        sums = tensors[f"{name}.in_sum2"].dequantize()
        counts = tensors.get(f"{name}.counts")
        if counts is None or not sums.size or np.prod(counts.shape) != np.prod(sums.shape[:-1]):
            raise source.damaged(f"the counts of {name!r} are missing or do not fit")
        seen = counts.dequantize().reshape(-1, 1)
        means[name] = (
            np.where(seen > 0, sums.reshape(len(seen), -1) / np.maximum(seen, 1), 1).astype(np.float32).ravel()
        )
        unseen[name] = int((seen <= 0).sum())
    dataset, *_ = setting(metadata, _DATASETS, list, []) or [""]
    return Imatrix(means, unseen, str(dataset), max(0, setting(metadata, _CHUNKS, int, 0)))


def _from_dat(source: Source) -> Imatrix:
    means = {}
    calls = 0
    entries = source.number("I")
    for _ in range(entries if 12 * entries < source.size else 0):
        (name,) = source.strings(1, "I")
        calls, count = source.unpack("2I")
        means[name] = np.frombuffer(source.take(4 * count), np.float32) / np.float32(max(calls, 1))
    return Imatrix(means, {}, "", calls)
