"""`save`: GGUF version 3."""

import os
import struct
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from qcandle.errors import InputError
from qcandle.files import shards
from qcandle.files.gguf_reader import DEFAULT_ALIGNMENT, MAGIC, is_alignment
from qcandle.files.values import MAX_NESTING, Array, Integer, Kind, Real, demanded_kind, element_kind, kind_of
from qcandle.integers import round_up, shortfall
from qcandle.storage import replacing
from qcandle.tensor.qtensor import QTensor, from_array

# ggml's limits
_MAX_NAME_BYTES = 63
_MAX_RANK = 4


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


def _write(file: BinaryIO, tensors: Mapping[str, QTensor], metadata: Mapping[str, Any], alignment: int) -> None:
    file.write(MAGIC + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        file.write(_entry(key, value, metadata.get("general.architecture")))
    offset = 0
    for name, tensor in tensors.items():
        rank = len(tensor.shape)
        type_id = getattr(tensor.dtype, "id", tensor.dtype)
        file.write(_string(name) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], type_id, offset))
        offset += round_up(tensor.nbytes, alignment)
    for tensor in tensors.values():
        file.write(bytes(shortfall(file.tell(), alignment)))
        file.write(tensor._bytes())
        tensor._release()
    file.write(bytes(shortfall(file.tell(), alignment)))


def _split(tensors: Mapping[str, QTensor], limit: int) -> list[dict[str, QTensor]]:
    parts: list[dict[str, QTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if parts[-1] and size + tensor.nbytes > limit:
            parts.append({})
            size = 0
        parts[-1][name] = tensor
        size += tensor.nbytes
    return parts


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
    parts = _split(stored, max_shard_bytes) if max_shard_bytes else [stored]
    paths = [Path(path)]
    if len(parts) > 1:
        paths = [
            paths[0].with_name(name) for name in shards.shard_names(paths[0].name.removesuffix(".gguf"), len(parts))
        ]
    with ExitStack() as stack:
        for index, (target, part) in enumerate(zip(paths, parts, strict=True)):
            keys = kept
            if len(parts) > 1:
                keys = {**(kept if index == 0 else {}), "general.alignment": alignment}
                keys |= zip(shards.KEYS, (index, len(parts), len(stored)), strict=True)
            file = stack.enter_context(replacing(target))
            _write(file, part, keys, int(alignment))
            file.flush()  # a full disk shows here, before any shard has taken its name
    return paths
