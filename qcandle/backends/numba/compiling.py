"""`njit`, with the options that all of this device's kernels share, and the types of their arguments."""

import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps
from numpy.typing import NDArray

from qcandle.kernels import cache as disk
from qcandle.kernels.compiler import note_compilation

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]
Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class Weights(Protocol):
    """A `QTensor`, as Numba sees it."""

    shape: tuple[int, ...]

    def dot(self, row: int, x: Floats) -> float: ...

    def dequantize_row(self, row: int, out: Floats) -> None: ...


class _Cache(NullCache):
    """Keeps a kernel beside the traced ones.

    Numba's own cache has no checksum, can give one signature another's code after a failed write, and misses an edit
    to a function that another file calls.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._start = 0.0

    def _entry(self, signature: Any, codegen: Any) -> str:
        toolchain = sys.version, numba.__version__, np.__version__, codegen.magic_tuple()
        identity = disk.digest(f"{self._function.__module__} {signature} {toolchain}")
        return f"{disk.sources_digest()}/numba_{self._function.__name__}_{identity}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        """If this gives None, Numba compiles, and then saves."""
        self._start = time.perf_counter()
        context.refresh()
        saved = disk.read(self._entry(signature, context.codegen()))
        return saved and CompileResult._rebuild(context, *pickle.loads(saved))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # addresses, which another process could not use
            disk.write(self._entry(signature, compiled.codegen), dumps(compiled._reduce()))
        note_compilation(time.perf_counter() - self._start)


def njit(function: Kernel) -> Kernel:
    """Division follows NumPy, and gives infinity where Python would raise."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    dispatcher._cache = _Cache(function)
    return dispatcher


if hasattr(os, "register_at_fork"):  # a child must not inherit Numba in the middle of a compilation
    _lock = global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
