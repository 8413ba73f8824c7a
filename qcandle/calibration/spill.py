"""Arrays that wait on disk."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import access_error

Spilled = Callable[[], NDArray[Any]]


class Spill:
    """A file with no name, so that even a killed run leaves nothing. It goes with the last of its arrays."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise access_error("write in", folder, error) from None
        weakref.finalize(self, self._file.close)

    def put(self, array: NDArray[Any]) -> Spilled:
        try:
            with self._lock:
                offset = self._file.seek(0, 2)
                self._file.write(np.ascontiguousarray(array).data)
                self._file.flush()
        except OSError as error:
            raise access_error("keep working data in", self._folder, error) from None
        return partial(self._read, offset, array.dtype, array.shape)

    def _read(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array.data)
        return array
