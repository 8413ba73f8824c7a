"""Where qcandle keeps things on disk, and how it writes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from qcandle.errors import AccessError, QcandleError, access_error


def cache_folder() -> Path:
    if chosen := os.environ.get("QCANDLE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "qcandle"


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole."""
    partial = path.parent / f"{path.name[:48]}.{os.urandom(4).hex()}.partial"
    try:
        if path.exists() and not path.is_file():
            raise AccessError(f"cannot write {path}: it is a folder or a device")
        file = partial.open("xb")
        try:
            with file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if path.exists():
                partial.chmod(path.stat().st_mode & 0o777)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except QcandleError:
        raise
    except OSError as error:
        raise access_error("write", path, error) from error
