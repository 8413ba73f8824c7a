"""llama.cpp's importance matrices, in GGUF or in their older `.dat` form."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qcandle.files.gguf_reader import MAGIC, read_gguf
from qcandle.files.source import Source


def read_imatrix(path: Path) -> dict[str, NDArray[np.float32]]:
    """For each weight tensor, the mean square of the activation in each column: flat, one expert after another."""
    source = Source(path)
    found = _from_gguf(source) if source.pages[:4] == MAGIC else _from_dat(source)
    if not found:
        raise source.error("is not an importance matrix")
    return found


def _from_gguf(source: Source) -> dict[str, NDArray[np.float32]]:
    _, tensors = read_gguf(source)
    found = {}
    for name in (key.removesuffix(".in_sum2") for key in tensors if key.endswith(".in_sum2")):
        sums = tensors[f"{name}.in_sum2"].dequantize()
        counts = tensors.get(f"{name}.counts")
        if counts is None or not sums.size or np.prod(counts.shape) != np.prod(sums.shape[:-1]):
            raise source.damaged(f"the counts of {name!r} are missing or do not fit")
        seen = counts.dequantize().reshape(-1, 1)
        means = np.where(seen > 0, sums.reshape(len(seen), -1) / np.maximum(seen, 1), 1)  # an expert that never ran
        found[name] = means.astype(np.float32).ravel()
    return found


def _from_dat(source: Source) -> dict[str, NDArray[np.float32]]:
    found = {}
    entries = source.number("I")
    for _ in range(entries if 12 * entries < source.size else 0):
        (name,) = source.strings(1, "I")
        calls, count = source.unpack("2I")
        found[name] = np.frombuffer(source.take(4 * count), np.float32) / np.float32(max(calls, 1))
    return found
