"""The files that a run writes. What is wrong with them should show before the work, and not after it."""

import os
import tempfile
from pathlib import Path

from qcandle.errors import InputError, access_error
from qcandle.storage import check_replaceable


def checkpoint_of(output: Path) -> Path:
    return Path(f"{output}.checkpoint.safetensors")


def checked(output: Path, log: Path | None) -> list[Path]:
    """All of them, if they can be written."""
    if output.suffix.lower() == ".safetensors":
        raise InputError(f"the output is a GGUF file, so it should not be named {output.name}")
    paths = [output, checkpoint_of(output)]
    if log is not None:
        if os.path.realpath(log) in map(os.path.realpath, paths):
            raise InputError(f"{log} would be written twice; choose another file for the log")
        paths.append(log)
    for path in paths:
        check_replaceable(path)
        try:
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise access_error("write", path, error) from None
    return paths
