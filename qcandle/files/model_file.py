"""`open`: a model file, told by its content."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from qcandle.errors import FormatError, MissingError
from qcandle.files import foreign, ggml_reader, shards
from qcandle.files.gguf_reader import MAGIC, read_gguf
from qcandle.files.source import Source
from qcandle.files.values import setting
from qcandle.tensor.qtensor import QTensor


class ModelFile:
    def __init__(self, metadata: dict[str, Any], tensors: dict[str, QTensor]) -> None:
        self.metadata: Mapping[str, Any] = metadata
        self.tensors: Mapping[str, QTensor] = MappingProxyType(tensors)

    def close(self) -> None:
        """The file is unmapped once no tensor taken from it is left."""
        self.tensors = MappingProxyType({})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(path: Path) -> tuple[dict[str, Any], dict[str, QTensor]]:
    source = Source(path)
    start = source.pages[:256]
    if part := foreign.describe_part(path.name):
        raise source.error(part)
    if MAGIC.startswith(start[:4]):
        return read_gguf(source)
    if start[:4] in ggml_reader.MAGICS:
        return ggml_reader.read_ggml(source)
    raise source.error(foreign.describe(start))


def _read_set(path: Path, count: int) -> tuple[dict[str, Any], dict[str, QTensor]]:
    paths = shards.siblings(path)
    if not paths or len(paths) != count:
        raise FormatError(
            f"{path} is one of {count} shards, which must be named like {shards.shard_names('x', count)[0]}"
        )
    if missing := [shard.name for shard in paths if not shard.exists()]:
        raise MissingError(f"{path} is one of {count} shards, and {missing[0]} is missing")
    parts = [_read(shard) for shard in paths]
    metadata = parts[0][0]
    tensors = {name: tensor for _, part in parts for name, tensor in part.items()}
    numbers = [setting(part, shards.NUMBER, int) for part, _ in parts]
    totals = {len(tensors), sum(len(part) for _, part in parts), setting(metadata, shards.TENSOR_COUNT, int)}
    if numbers != list(range(count)) or len(totals) > 1:
        raise FormatError(f"{path} and the shards beside it do not belong together")
    return metadata, tensors


def open(path: str | os.PathLike[str]) -> ModelFile:
    """Map a GGUF or GGML file, or a whole split set from any of its shards. No weights are read yet."""
    metadata, tensors = _read(Path(path))
    count = setting(metadata, shards.COUNT, int, 1)
    if count > shards.MAX_COUNT:
        raise FormatError(f"{path} is damaged: it claims to be one of {count} shards")
    return ModelFile(*_read_set(Path(path), count)) if count > 1 else ModelFile(metadata, tensors)
