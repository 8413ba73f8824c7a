"""A mapped file, a cursor that never leaves it, and the tensors that lie in it."""

import mmap
import os
import stat
import struct
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import FormatError, access_error
from qcandle.quant.format import Format
from qcandle.quant.formats import BY_ID
from qcandle.storage import open_replaceable
from qcandle.tensor.qtensor import QTensor

MAX_RANK = 8
MAX_WEIGHTS = 1 << 48


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        try:
            if stat.S_ISFIFO(path.stat().st_mode):
                raise self.error("is a pipe; save it to a file first")
            if path.is_dir():  # Windows would say only "access denied"
                raise IsADirectoryError("it is a directory")
            with open_replaceable(path) as file:
                self.size = os.fstat(file.fileno()).st_size
                if not self.size:
                    raise self.error("is empty; download it again")
                self.pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise access_error("open", path, error) from error

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.path} {problem}")

    def damaged(self, problem: str) -> FormatError:
        return self.error(f"is damaged: {problem}")

    def require(self, end: int) -> None:
        if end > self.size:
            raise self.error(f"is truncated or damaged: it should have at least {end} bytes, and has {self.size}")

    def take(self, size: int) -> bytes:
        self.require(self.position + size)
        self.position += size
        return self.pages[self.position - size : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def number(self, code: str) -> Any:
        return self.unpack(code)[0]

    def strings(self, count: int, length_code: str) -> list[str]:
        """Bytes that are not UTF-8 become lone surrogates, and are written back as they were."""
        length = struct.Struct(f"<{length_code}")
        self.require(self.position + count * length.size)
        pages = self.pages
        read_length = length.unpack_from
        width = length.size
        end = self.position
        found = []
        last_start = self.size - width
        for _ in range(count):  # a vocabulary makes this the slowest part of opening a file
            start = end + width
            end = start + read_length(pages, end)[0] if end <= last_start else start
            if end > last_start:
                self.require(end)
            found.append(pages[start:end].decode("utf-8", "surrogateescape"))
        self.position = end
        return found

    def shape(self, name: str, rank: int, code: str) -> tuple[int, ...]:
        if rank > MAX_RANK:
            raise self.damaged(f"tensor {name!r} claims {rank} dimensions")
        shape = self.unpack(f"{rank}{code}")[::-1] or (1,)
        if prod(max(1, length) for length in shape) > MAX_WEIGHTS:
            raise self.damaged(f"tensor {name!r} claims the shape {shape}")
        return shape

    def tensor_bytes(self, name: str, type_id: int, shape: tuple[int, ...]) -> int:
        dtype = BY_ID[type_id]
        if shape[-1] % dtype.block_size:
            raise self.damaged(f"the rows of {name!r}, of {shape[-1]} weights, are not whole {dtype} blocks")
        return prod(shape) // dtype.block_size * dtype.block_bytes


class StoredTensor(QTensor):
    def __init__(self, source: Source, start: int, size: int, type_id: int, shape: tuple[int, ...]) -> None:
        super().__init__(np.frombuffer(source.pages, np.uint8, size, start), BY_ID[type_id], shape)
        self._pages = source.pages
        self._start = start

    def _release(self) -> None:
        with suppress(AttributeError, OSError, ValueError):  # not every system can
            before = self._start % mmap.PAGESIZE
            self._pages.madvise(mmap.MADV_DONTNEED, self._start - before, before + self.nbytes)


class UnreadableTensor(QTensor):
    """Its file opens, and only using it is an error."""

    def __init__(self, problem: str, type_id: int, shape: tuple[int, ...], extent: NDArray[np.uint8] | None) -> None:
        """`extent` is the file up to the next tensor, if another GGUF file could hold those bytes."""
        self._problem = problem
        self._dtype = type_id
        self._shape = shape
        self._extent = extent

    @property
    def data(self) -> NDArray[np.uint8]:
        raise FormatError(self._problem)

    @property
    def nbytes(self) -> int:
        return 0 if self._extent is None else self._extent.size

    def _format(self) -> Format:
        raise FormatError(self._problem)

    def _bytes(self) -> memoryview:
        return (self.data if self._extent is None else self._extent).data
