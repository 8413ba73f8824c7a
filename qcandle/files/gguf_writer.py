"""`save`: GGUF version 3."""

import os
import struct
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from qcandle.errors import InputError
from qcandle.files import shards
from qcandle.files.gguf_reader import DEFAULT_ALIGNMENT, MAGIC, is_alignment, read_gguf
from qcandle.files.source import Source
from qcandle.files.values import MAX_NESTING, Array, Integer, Kind, Real, demanded_kind, element_kind, kind_of
from qcandle.integers import round_up, shortfall
from qcandle.storage import replacing
from qcandle.tensor.qtensor import QTensor, from_array

# ggml's limits
_MAX_NAME_BYTES = 63
_MAX_RANK = 4

_COUNTS = "<IQQ"  # the version, tensors and entries

Tensors = dict[str, QTensor]


def _string(text: str | bytes) -> bytes:
    raw = text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(raw)) + raw


def _values(values: Any, kind: Kind, depth: int) -> bytes:
    wanted = {Kind.STRING: (str, bytes), Kind.ARRAY: (list, tuple, np.ndarray)}.get(
        kind, (int, float, np.number, np.bool_)
    )
    if not all(isinstance(value, wanted) for value in values):
        raise InputError(f"it must be {kind.name}")
    if kind is Kind.STRING:
        return b"".join(map(_string, values))
    if kind is Kind.ARRAY:
        return b"".join(_array(value, element_kind(value), depth + 1) for value in values)
    with np.errstate(over="raise", invalid="ignore"):
        packed = np.array(values, kind.dtype)
    if kind.dtype.kind != "f" and packed.tolist() != list(values):
        raise InputError(f"it must be {kind.name}")
    return packed.tobytes()


def _array(values: Any, element: Kind, depth: int) -> bytes:
    if depth >= MAX_NESTING:
        raise InputError(f"arrays can be nested at most {MAX_NESTING} deep")
    return struct.pack("<IQ", element, len(values)) + _values(values, element, depth)


def _entry(key: str, value: Any, architecture: object) -> bytes:
    try:
        kind = kind_of(value)
        demanded = None if isinstance(value, Integer | Real | Array) else demanded_kind(key, architecture)
        if kind is Kind.ARRAY:
            body = _array(value, element_kind(value) if demanded is None else demanded, 0)
        else:
            kind = kind if demanded is None else demanded
            body = _values([value], kind, 0)
        return _string(key) + struct.pack("<I", kind) + body
    except (ValueError, ArithmeticError) as error:
        raise InputError(f"cannot store {repr(value)[:40]} as {key}: {error}") from None


def _checked(name: str, tensor: QTensor | ArrayLike) -> QTensor:
    if len(_string(name)) - 8 > _MAX_NAME_BYTES:
        raise InputError(f"the tensor name {name!r} is longer than the {_MAX_NAME_BYTES} bytes that GGUF allows")
    stored = tensor if isinstance(tensor, QTensor) else from_array(np.asarray(tensor))
    if len(stored.shape) > _MAX_RANK:
        raise InputError(f"tensor {name!r} has {len(stored.shape)} dimensions; GGUF allows {_MAX_RANK}")
    return stored


def _entries(metadata: Mapping[str, Any]) -> list[bytes]:
    return [_entry(key, value, metadata.get("general.architecture")) for key, value in metadata.items()]


def _description(name: str, tensor: QTensor, offset: int) -> bytes:
    rank = len(tensor.shape)
    type_id = getattr(tensor.dtype, "id", tensor.dtype)
    return _string(name) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], type_id, offset)


def _write(file: BinaryIO, tensors: Tensors, entries: list[bytes], alignment: int) -> None:
    file.write(MAGIC + struct.pack(_COUNTS, 3, len(tensors), len(entries)))
    file.writelines(entries)
    offset = 0
    for name, tensor in tensors.items():
        file.write(_description(name, tensor, offset))
        offset += round_up(tensor.nbytes, alignment)
    for tensor in tensors.values():
        file.write(bytes(shortfall(file.tell(), alignment)))
        file.write(tensor._bytes())
        tensor._release()
    file.write(bytes(shortfall(file.tell(), alignment)))


def header_bytes(tensors: Mapping[str, QTensor], metadata: Mapping[str, Any]) -> int:
    """Of one whole file, up to its first tensor."""
    entries = _entries({key: value for key, value in metadata.items() if key not in shards.KEYS})
    descriptions = [_description(name, tensor, 0) for name, tensor in tensors.items()]
    size = len(MAGIC) + struct.calcsize(_COUNTS) + sum(map(len, entries + descriptions))
    return round_up(size, int(metadata.get("general.alignment", DEFAULT_ALIGNMENT)))


def file_bytes(tensors: Mapping[str, QTensor], metadata: Mapping[str, Any]) -> int:
    alignment = int(metadata.get("general.alignment", DEFAULT_ALIGNMENT))
    return header_bytes(tensors, metadata) + sum(round_up(tensor.nbytes, alignment) for tensor in tensors.values())


def _shard_entries(entries: list[bytes], index: int, count: int, tensor_count: int, alignment: int) -> list[bytes]:
    """The first shard has the model's metadata."""
    own = _entries(dict(zip(shards.KEYS, (index, count, tensor_count), strict=True)))
    return (_entries({"general.alignment": alignment}) if index else entries) + own


def _split(tensors: Tensors, first: list[bytes], later: list[bytes], limit: int, alignment: int) -> list[Tensors]:
    """Into files of at most `limit` bytes, given the entries of the first file and of a later one."""
    opening = len(MAGIC) + struct.calcsize(_COUNTS)
    parts: list[Tensors] = [{}]
    header = opening + sum(map(len, first))
    data = 0
    for name, tensor in tensors.items():
        description = len(_description(name, tensor, 0))
        stored = round_up(tensor.nbytes, alignment)
        if round_up(header + description, alignment) + data + stored > limit:
            parts.append({})  # which may leave the first with metadata alone
            header = opening + sum(map(len, later))
            data = 0
        parts[-1][name] = tensor
        header += description
        data += stored
    return parts


def _as_in_the_set(paths: list[Path], tensors: Tensors) -> list[Tensors]:
    """Each tensor stays in the shard that has it now."""
    layout = [list(read_gguf(Source(path))[1]) if path.exists() else [] for path in paths]
    if sorted(name for names in layout for name in names) != sorted(tensors):
        raise InputError(f"writing there would break the set of {paths[0]}, which has other tensors")
    return [{name: tensors[name] for name in names} for names in layout]


def _files(
    path: Path, tensors: Tensors, entries: list[bytes], limit: int | None, alignment: int
) -> dict[Path, Tensors]:
    """One shard is never replaced without the rest of its set."""
    if limit and len(_split(tensors, entries, [], limit, alignment)) > 1:
        first, later = (_shard_entries(entries, index, 0, 0, alignment) for index in (0, 1))
        parts = _split(tensors, first, later, limit, alignment)
        if len(parts) > shards.MAX_COUNT:
            raise InputError(f"that would make {len(parts)} shards; GGUF allows {shards.MAX_COUNT}")
        named = shards.SHARD_NAME.fullmatch(path.name)
        names = shards.shard_names(named["stem"] if named else path.name.removesuffix(".gguf"), len(parts))
        return dict(zip(map(path.with_name, names), parts, strict=True))
    siblings = shards.siblings(path) or []
    if path in siblings and any(sibling != path and sibling.exists() for sibling in siblings):
        return dict(zip(siblings, _as_in_the_set(siblings, tensors), strict=True))
    return {path: tensors}


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, QTensor | ArrayLike],
    metadata: Mapping[str, Any] | None = None,
    *,
    max_shard_bytes: int | None = None,
) -> list[Path]:
    """Write a file, or shards named after it, and return their paths. Nothing is replaced until all is written."""
    kept = {key: value for key, value in (metadata or {}).items() if key not in shards.KEYS}
    alignment = kept.get("general.alignment", DEFAULT_ALIGNMENT)
    if not is_alignment(alignment):
        raise InputError(f"general.alignment must be a power of two, not {alignment!r}")
    if max_shard_bytes is not None and max_shard_bytes < 1:
        raise InputError(f"max_shard_bytes must be positive, not {max_shard_bytes}")
    stored = {name: _checked(name, tensor) for name, tensor in tensors.items()}
    entries = _entries(kept)
    files = _files(Path(path), stored, entries, max_shard_bytes, int(alignment))
    oversized = []
    with ExitStack() as stack:
        for index, (target, part) in enumerate(files.items()):
            own = _shard_entries(entries, index, len(files), len(stored), alignment) if len(files) > 1 else entries
            file = stack.enter_context(replacing(target))
            _write(file, part, own, int(alignment))
            file.flush()  # a full disk shows here, before any shard has taken its name
            if max_shard_bytes and file.tell() > max_shard_bytes:
                oversized.append(next(iter(part), "the metadata"))
    if oversized:
        names = ", ".join(oversized[:3]) + (" and more" if oversized[3:] else "")
        warnings.warn(f"what cannot be split is in a shard of over {max_shard_bytes} bytes: {names}", stacklevel=2)
    return list(files)
