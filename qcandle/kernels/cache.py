"""Compiled kernels on disk.

Machine code is filed under a hash of the text that was traced, so it cannot be stale. Tracing takes time, so a
kernel that qcandle's own sources define also gets a shortcut, under a hash of those sources, that names its code.
"""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import qcandle
from qcandle.storage import cache_folder, replacing

_CHECKSUM_BYTES = 32


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@cache
def sources_digest() -> str:
    """Changes with any of qcandle's source files."""
    sources = hashlib.sha256(qcandle.__version__.encode())
    for path in sorted(map(str, Path(qcandle.__file__).parent.rglob("*.py"))):
        with open(path, "rb") as file:
            sources.update(file.read())
    return sources.hexdigest()[:16]


def is_ours(value: object) -> bool:
    """Whether qcandle's sources and `repr` say all that there is to know of a function, class or constant."""
    if value is None or type(value) in (bool, int, float, str):
        return True
    if isinstance(value, tuple) and not all(map(is_ours, value)):
        return False
    return type(value) is tuple or getattr(value, "__module__", "").startswith("qcandle.")


def read(name: str) -> bytes | None:
    """None if the entry is missing or damaged."""
    with suppress(OSError):
        entry = (cache_folder() / "kernels" / name).read_bytes()
        checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(content).digest():
            return content
    return None


def write(name: str, content: bytes) -> None:
    path = cache_folder() / "kernels" / name
    with suppress(OSError):  # without a cache, the next run compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
