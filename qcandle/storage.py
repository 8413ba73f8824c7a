"""Where qcandle keeps things on disk, and how it writes them."""

import glob
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from qcandle.errors import AccessError, InputError, QcandleError, access_error

_NAME_KEPT = 48  # characters of a file's name, in that of its temporary one
_MARK_BYTES = 4


def cache_folder() -> Path:
    if chosen := os.environ.get("QCANDLE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "qcandle"


def open_replaceable(path: Path) -> BinaryIO:
    """Open a file for reading, such that `replacing` can give its name to another while it is open or mapped."""
    if sys.platform == "win32":
        from qcandle.windows import open_movable

        return open(path, "rb", opener=open_movable)
    return path.open("rb")


def _beside(path: Path, suffix: str) -> Path:
    return path.parent / f"{path.name[:_NAME_KEPT]}.{os.urandom(_MARK_BYTES).hex()}.{suffix}"


def half_written(path: Path) -> list[Path]:
    """What `replacing` is writing for that path, or was when it was killed."""
    mark = "[0-9a-f]" * (2 * _MARK_BYTES)
    return list(path.parent.glob(f"{glob.escape(path.name[:_NAME_KEPT])}.{mark}.partial"))


def _take_name(new: Path, path: Path) -> None:
    try:
        new.replace(path)
    except PermissionError:
        if sys.platform != "win32" or not path.exists():
            raise
        # Windows cannot replace a mapped file, but can move it aside, and delete it when its last reader has gone.
        old = path.rename(_beside(path, "old"))
        try:
            new.rename(path)
        except BaseException:
            old.rename(path)
            raise
        with suppress(OSError):  # the new file is in place, whatever becomes of the old
            old.chmod(stat.S_IWRITE)
            os.close(os.open(old, os.O_RDONLY | os.O_TEMPORARY))


def check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise AccessError(f"cannot write {path}: it is a folder or a device")
    if path.is_symlink() and path.readlink().parent.name == "fd":  # as /dev/stdout, which root has the right to replace
        raise AccessError(f"cannot write {path}: it is a stream; name a file")


def check_apart(outputs: Iterable[Path], inputs: Iterable[str | Path | None]) -> None:
    present = [name for name in inputs if name and os.path.exists(name)]
    for output in outputs:
        if output.exists() and any(map(output.samefile, present)):
            raise InputError(f"{output} is an input; choose another file to write")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole."""
    partial = _beside(path, "partial")
    try:
        check_replaceable(path)
        file = partial.open("xb")
        try:
            with file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if path.exists():
                partial.chmod(path.stat().st_mode & 0o777)
            _take_name(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except QcandleError:
        raise
    except OSError as error:
        raise access_error("write", path, error) from error


def check_free(path: Path) -> None:
    """A folder is never written over, since it may hold files that its writer knows nothing of."""
    try:
        entries = os.listdir(path) if path.is_dir() else None
    except OSError as error:
        raise access_error("write", path, error) from error
    if entries:  # perhaps only the partial folder of a run that was killed
        raise AccessError(f"the folder {path} is there already, and holds {min(entries)}; name a new or an empty one")
    if entries is None and os.path.lexists(path):
        raise AccessError(f"cannot write the folder {path}: a file has that name")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, whose content appears at `path` only once it is whole."""
    check_free(path)
    is_there = path.is_dir()  # then it is kept: it may be the working directory, or a mount
    partial = _beside(path / "files" if is_there else path, "partial")
    try:
        partial.mkdir()
        try:
            yield partial
            if is_there:
                for entry in partial.iterdir():
                    entry.rename(path / entry.name)
            else:
                partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except QcandleError:
        raise
    except OSError as error:
        raise access_error("write", path, error) from error
