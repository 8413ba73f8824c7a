"""GGUF, versions 1 to 3."""

from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from qcandle.files.source import Source, StoredTensor, UnreadableTensor
from qcandle.files.values import MAX_NESTING, Kind, array, number
from qcandle.integers import round_up
from qcandle.quant.formats import BY_ID
from qcandle.tensor.qtensor import QTensor

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    type_id: int
    offset: int


def is_alignment(value: object) -> bool:
    return isinstance(value, int | np.integer) and 0 < int(value) < 1 << 32 and int(value).bit_count() == 1


def read_gguf(source: Source) -> tuple[dict[str, Any], dict[str, QTensor]]:
    return _Reader(source).read()


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source = source
        _, version = source.unpack("4sI")
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise source.error("is big-endian GGUF; qcandle reads only little-endian files")
        if version not in (1, 2, 3):
            raise source.error(f"is GGUF version {version}; qcandle reads versions 1 to 3")
        self.count_code = "I" if version == 1 else "Q"

    def read(self) -> tuple[dict[str, Any], dict[str, QTensor]]:
        source = self.source
        tensor_count, key_count = source.unpack(f"2{self.count_code}")
        source.require(source.position + 16 * tensor_count + 9 * key_count)  # the least that they can take
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name("key", metadata)
            metadata[key] = self._value(self._kind())
        entries: dict[str, _Entry] = {}
        for _ in range(tensor_count):
            name = self._new_name("tensor", entries)
            shape = source.shape(name, source.number("I"), self.count_code)
            entries[name] = _Entry(shape, *source.unpack("IQ"))
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not is_alignment(alignment):
            raise source.damaged(f"general.alignment is {repr(alignment)[:40]}, not a power of two")
        return metadata, self._tensors(entries, round_up(source.position, alignment), alignment)

    def _new_name(self, what: str, taken: dict[str, Any]) -> str:
        name = self.source.strings(1, self.count_code)[0]
        if name in taken:
            raise self.source.damaged(f"the {what} {name[:80]!r} is there twice")
        return name

    def _kind(self) -> Kind:
        code = self.source.number("I")
        if code > max(Kind):
            raise self.source.damaged(f"there is no metadata type {code}")
        return Kind(code)

    def _value(self, kind: Kind, depth: int = 0) -> Any:
        if kind is Kind.ARRAY:
            if depth == MAX_NESTING:
                raise self.source.damaged(f"arrays are nested more than {MAX_NESTING} deep")
            element = self._kind()
            return array(self._values(element, self.source.number(self.count_code), depth + 1), element)
        value = self._values(kind, 1, depth)[0]
        return value if kind is Kind.STRING else number(value, kind)

    def _values(self, kind: Kind, count: int, depth: int) -> list[Any]:
        if kind is Kind.STRING:
            return self.source.strings(count, self.count_code)
        if kind is Kind.ARRAY:
            self.source.require(self.source.position + 8 * count)
            return [self._value(kind, depth) for _ in range(count)]
        return list(np.frombuffer(self.source.take(count * kind.dtype.itemsize), kind.dtype).tolist())

    def _tensors(self, entries: dict[str, _Entry], start: int, alignment: int) -> dict[str, QTensor]:
        source = self.source
        sizes = {
            name: source.tensor_bytes(name, e.type_id, e.shape) for name, e in entries.items() if e.type_id in BY_ID
        }
        if entries:
            source.require(start + max(entry.offset + sizes.get(name, 0) for name, entry in entries.items()))
        ends = sorted({entry.offset for entry in entries.values()} | {source.size - start})
        tensors: dict[str, QTensor] = {}
        for name, (shape, type_id, offset) in entries.items():
            room = ends[min(bisect_right(ends, offset), len(ends) - 1)] - offset
            if offset % alignment or sizes.get(name, 0) > room:
                raise source.damaged(f"tensor {name!r} is misaligned, or overlaps the next")
            if name in sizes:
                tensors[name] = StoredTensor(source, start + offset, sizes[name], type_id, shape)
            else:
                problem = f"tensor {name!r} has type {type_id}, which qcandle does not know"
                extent = np.frombuffer(source.pages, np.uint8, room, start + offset)
                tensors[name] = UnreadableTensor(problem, type_id, shape, extent)
        return tensors
