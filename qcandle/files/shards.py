"""The names of the files that a split model is kept in."""

import re
from pathlib import Path

NUMBER, COUNT, TENSOR_COUNT = KEYS = "split.no", "split.count", "split.tensors.count"
MAX_COUNT = 65535
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


def shard_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def siblings(path: Path) -> list[Path] | None:
    """All the shards of a set, if `path` is named as one of them."""
    named = SHARD_NAME.fullmatch(path.name)
    return named and [path.with_name(name) for name in shard_names(named["stem"], int(named["count"]))]
