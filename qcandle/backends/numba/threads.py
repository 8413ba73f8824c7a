"""Large products on several threads, by rows.

`prange` would be shorter, but Numba's threads end the process after a fork, or when two callers meet.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import prod
from typing import Any

import numpy as np

from qcandle.backends.numba.compiling import Floats
from qcandle.backends.numba.layers import linear

_WORTH_A_THREAD = 1 << 21  # multiply-adds


@cache
def _helpers(count: int, process: int) -> ThreadPoolExecutor:
    """The child of a fork has none of its parent's threads."""
    return ThreadPoolExecutor(count, thread_name_prefix="qcandle")


def shared_linear(x: Floats, w: Any, threads: int) -> Floats:
    parts = min(threads, len(w), len(x) * prod(w.shape) // _WORTH_A_THREAD)
    if parts < 2:
        return linear(x, w)
    first, *others = (w[part * len(w) // parts : (part + 1) * len(w) // parts] for part in range(parts))
    pending = [_helpers(threads - 1, os.getpid()).submit(linear, x, rows) for rows in others]
    return np.hstack([linear(x, first), *(future.result() for future in pending)])
