"""How many threads to use: by default one for each performance core.

A hyperthread adds little to a kernel that already fills its core, and every job waits for its slowest thread.
"""

import ctypes
import math
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path

from qcandle.errors import InputError

MAX_THREADS = 1024
_FAST_CAPACITY = 0.75  # of the best core's: performance cores differ a little among themselves

# The start of Windows' record of a core: the record's size, the core's efficiency class, and its CPUs as a mask.
_WINDOWS_CORE = struct.Struct("<4xIxB22xQ")


def thread_count(requested: int | None) -> int:
    if requested is None:
        return _default()
    if not isinstance(requested, Integral) or not 1 <= requested <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {requested!r}")
    return int(requested)


@cache
def _default() -> int:
    cores = 0
    if sys.platform == "linux":
        cores = linux_cores(os.sched_getaffinity(0), Path("/"))
    elif sys.platform == "darwin":
        cores = mac_cores(ctypes.CDLL(None).sysctlbyname)
    elif sys.platform == "win32":
        from qcandle import windows

        cores = windows_cores(windows.core_records(), windows.affinity())
    return min(cores or os.cpu_count() or 1, MAX_THREADS)


def mac_cores(sysctlbyname: Callable[..., int]) -> int:
    for name in (b"hw.perflevel0.physicalcpu", b"hw.physicalcpu"):  # the first came with macOS 12
        cores = ctypes.c_int()
        size = ctypes.c_size_t(ctypes.sizeof(cores))
        if sysctlbyname(name, ctypes.byref(cores), ctypes.byref(size), None, ctypes.c_size_t(0)) == 0:
            return cores.value
    return 0


def windows_cores(records: bytes, affinity: int | None) -> int:
    """The cores of the fastest class among those that `affinity` allows."""
    classes = []
    start = 0
    while start < len(records):
        size, efficiency_class, cpus = _WINDOWS_CORE.unpack_from(records, start)
        if affinity is None or cpus & affinity:
            classes.append(efficiency_class)
        start += size
    return classes.count(max(classes, default=0))


def linux_cores(allowed: set[int], root: Path) -> int:
    """The fastest physical cores among the `allowed` CPUs, or the cgroup's quota if that is less."""
    folder = root / "sys/devices/system/cpu"
    intel_efficiency_cpus = _listed_cpus(_read(root / "sys/devices/cpu_atom/cpus"))
    candidates = (allowed - intel_efficiency_cpus) or allowed
    capacities = {cpu: int(_read(folder / f"cpu{cpu}/cpu_capacity") or 0) for cpu in candidates}
    least = _FAST_CAPACITY * max(capacities.values())
    fast = [cpu for cpu, capacity in capacities.items() if capacity >= least]
    cores = {_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast}
    return min([len(cores), *_quotas(root)])


def _listed_cpus(text: str) -> set[int]:
    """Linux writes a set of CPUs as "2,8-11"."""
    ranges = [part.split("-") for part in text.replace(",", " ").split()]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _quotas(root: Path) -> list[int]:
    """Every limit on this process's cgroup and its ancestors, in whole CPUs, for cgroup v2 and v1."""
    mount = root / "sys/fs/cgroup"
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (mount / controllers / ancestor for ancestor in (group, *group.parents)):
            version_1_limit = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
            limit = _read(folder / "cpu.max") or version_1_limit
            with suppress(ValueError):  # no file, or "max"
                quota, period = map(int, limit.split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
