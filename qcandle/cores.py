"""How many threads to use."""

import math
import os
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path

from qcandle.errors import InputError

MAX_THREADS = 1024


def thread_count(requested: int | None) -> int:
    if requested is None:
        return _default()
    if not isinstance(requested, Integral) or not 1 <= requested <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {requested!r}")
    return int(requested)


@cache
def _default() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    return usable_cores(allowed, Path("/"))


def usable_cores(allowed: set[int], root: Path) -> int:
    """The physical cores among the `allowed` CPUs, or the cgroup's quota if that is less."""
    siblings = root / "sys/devices/system/cpu"
    cores = {_read(siblings / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    return min([len(cores), *_quotas(root)])


def _quotas(root: Path) -> list[int]:
    """Every limit on this process's cgroup and its ancestors, in whole CPUs, for cgroup v2 and v1."""
    mount = root / "sys/fs/cgroup"
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (mount / controllers / ancestor for ancestor in (group, *group.parents)):
            limit = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(
                folder / "cpu.cfs_period_us"
            )
            with suppress(ValueError):  # no file, or "max"
                quota, period = map(int, limit.split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
