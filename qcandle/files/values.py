"""Metadata values. They act as Python's own, and remember how the file stored them."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from qcandle.errors import FormatError, InputError

MAX_NESTING = 16


class Kind(IntEnum):
    UINT8, INT8, UINT16, INT16, UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64, INT64, FLOAT64 = range(13)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.name.lower())


class Integer(int):
    kind: Kind


class Real(float):
    kind: Kind


class Array(list[Any]):
    element: Kind


def number(value: Any, kind: Kind) -> Any:
    if kind is Kind.BOOL:
        return bool(value)
    tagged = Real(value) if kind.dtype.kind == "f" else Integer(value)
    tagged.kind = kind
    return tagged


def array(values: Iterable[Any], element: Kind) -> Array:
    tagged = Array(values)
    tagged.element = element
    return tagged


# llama.cpp refuses these keys in any other type. For an array, this is the type of its elements.
_DEMANDED = {
    Kind.INT32: r"^general\.sampling\.(top_k|penalty_last_n|mirostat)$|\.token_type$|^split\.tensors\.count$",
    Kind.UINT8: r"\.precompiled_charsmap$",
    Kind.UINT16: r"^split\.(no|count)$",
    Kind.FLOAT32: r"^general\.sampling\.(?!sequence)|\.scores$|\.rope\.(freq_base\w*|scale_linear)$|_epsilon$"
    r"|\.rope\.scaling\.(\w*factor|yarn_(?!truncate)\w+)$|_softcapping$|(\.attention\.|_)scale$|\.lora\.alpha$",
    Kind.UINT32: r"_token_id$|_length$|_count(_kv)?$|\.(alignment|file_type|quantization_version|vocab_size"
    r"|sliding_window|pooling_type)$",
    Kind.BOOL: r"^tokenizer\.ggml\.(add_\w+|remove_extra_whitespaces|normalizer\.\w+)$|\.yarn_truncate$",
    Kind.STRING: r"^general\.(architecture|name)$|^tokenizer\.(chat_template|ggml\.(model|pre|tokens|merges))$",
}


def demanded_kind(key: str, architecture: object) -> Kind | None:
    if key.split(".")[0] not in ("general", "tokenizer", "split", "adapter", architecture):
        return None
    return next((kind for kind, pattern in _DEMANDED.items() if re.search(pattern, key)), None)


def kind_of(value: Any) -> Kind:
    """The kind that a value remembers, or else the one that suits it."""
    if isinstance(value, Integer | Real):
        return value.kind
    if isinstance(value, str | bytes):
        return Kind.STRING
    if isinstance(value, list | tuple | np.ndarray):
        return Kind.ARRAY
    if isinstance(value, np.generic) and value.dtype.name.upper() in Kind.__members__:
        return Kind[value.dtype.name.upper()]
    if isinstance(value, bool):
        return Kind.BOOL
    if isinstance(value, int):
        return _integer_kind(value, value, (Kind.UINT32, Kind.INT32, Kind.INT64))
    if isinstance(value, float | np.floating):
        return Kind.FLOAT32
    raise InputError(f"GGUF cannot store a {type(value).__name__}")


def _integer_kind(low: int, high: int, choices: tuple[Kind, ...]) -> Kind:
    fitting = (kind for kind in choices if np.iinfo(kind.dtype).min <= low and high <= np.iinfo(kind.dtype).max)
    return next(fitting, Kind.UINT64)


def element_kind(values: Any) -> Kind:
    if isinstance(values, Array):
        return values.element
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        return kind_of(values.dtype.type(0))
    if all(type(value) is int for value in values):
        return _integer_kind(min(values, default=0), max(values, default=0), (Kind.INT32, Kind.INT64))
    kinds = {kind_of(value) for value in values}
    if len(kinds) == 1:
        return kinds.pop()
    if kinds & {Kind.STRING, Kind.ARRAY}:
        raise InputError("the elements of an array must be of one kind")
    return Kind.FLOAT32 if kinds & {Kind.FLOAT32, Kind.FLOAT64} else Kind.INT64


def as_stored(value: Any) -> Any:
    """What a file would give back for it: a plain float has 32 bits there."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, tuple):
        return list(value)
    return float(np.float32(value)) if isinstance(value, float) and kind_of(value) is Kind.FLOAT32 else value


REQUIRED: Any = object()
_CALLED = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "an array"}


def setting(metadata: Mapping[str, Any], key: str, kind: type, default: Any = REQUIRED) -> Any:
    """A value that a model needs, as a plain `kind`, whatever width the file gave it."""
    if key not in metadata:
        if default is REQUIRED:
            raise FormatError(f"the file has no {key}")
        return default
    value = metadata[key]
    accepted = {float: (int, float, np.number), bool: (int, np.bool_), int: (int, np.integer)}.get(kind, kind)
    if not isinstance(value, accepted):
        raise FormatError(f"{key} must be {_CALLED[kind]}, not {repr(value)[:40]}")
    return value if kind is list else kind(value)
