"""`njit`, with the options that all of this device's kernels share, and the types of their arguments."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeAlias, TypeVar

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy.typing import NDArray

from qcandle.kernels.cache import sources_digest
from qcandle.kernels.compiler import note_compilation
from qcandle.storage import cache_folder

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]
Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class Weights(Protocol):
    """A `QTensor`, as Numba sees it."""

    shape: tuple[int, ...]

    def dot(self, row: int, x: Floats) -> float: ...

    def dequantize_row(self, row: int, out: Floats) -> None: ...


class _Cache(FunctionCache):
    """A damaged entry, or a full disk, only costs time. Numba compiles between a failed load and a save."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        self._start = time.perf_counter()
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        note_compilation(time.perf_counter() - self._start)
        with suppress(OSError):
            super().save_overload(signature, compiled)


def njit(function: Kernel) -> Kernel:
    """Division follows NumPy, and gives infinity where Python would raise.

    Numba's own cache misses an edit to a function that another file calls, so its folder is named by all sources.
    """
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(cache_folder() / "numba" / sources_digest())
    with suppress(RuntimeError):  # no folder can be written
        dispatcher._cache = _Cache(function)
    numba.config.CACHE_DIR = usual
    return dispatcher
