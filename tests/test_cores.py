"""The default number of threads, on machines described as each system describes them."""

import ctypes
import os
import struct
import sys

import pytest
from support.processes import run_python

from qcandle.cores import linux_cores, mac_cores, thread_count, windows_cores
from qcandle.errors import InputError


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def write_cpus(root, name, values):
    write_files(root, {f"sys/devices/system/cpu/cpu{cpu}/{name}": f"{value}\n" for cpu, value in enumerate(values)})


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4),
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/cpu.max": "150000 100000\n",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/x\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            4,
        ),
    ],
)
def test_default_threads_follow_cores_affinity_and_quota(tmp_path, files, expected):
    write_files(tmp_path, files)
    write_cpus(tmp_path, "topology/thread_siblings_list", ["0,4", "1,5", "2,6", "3,7"] * 2)
    assert linux_cores(set(range(8)), tmp_path) == expected
    assert linux_cores({0, 4}, tmp_path) == 1


@pytest.mark.parametrize("threads", [0, -1, 1.5, 10**6])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(InputError, match="threads"):
        thread_count(threads)


def test_intels_efficiency_cores_count_only_when_no_other_is_allowed(tmp_path):
    write_cpus(tmp_path, "topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7, 8])
    write_files(tmp_path, {"sys/devices/cpu_atom/cpus": "4-7,8\n"})
    assert linux_cores(set(range(9)), tmp_path) == 2
    assert linux_cores({4, 5, 8}, tmp_path) == 3


def test_arms_little_cores_count_only_when_no_other_is_allowed(tmp_path):
    write_cpus(tmp_path, "cpu_capacity", [380, 380, 380, 380, 870, 870, 1024])
    assert linux_cores(set(range(7)), tmp_path) == 3
    assert linux_cores({0, 1}, tmp_path) == 2


@pytest.mark.parametrize(
    ("values", "expected"),
    [({b"hw.perflevel0.physicalcpu": 6, b"hw.physicalcpu": 10}, 6), ({b"hw.physicalcpu": 4}, 4)],
)
def test_a_mac_counts_its_performance_cores(values, expected):
    integer = ctypes.POINTER(ctypes.c_int)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, integer, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    def sysctlbyname(name, value, *_):
        if name not in values:
            return -1
        value[0] = values[name]
        return 0

    assert mac_cores(sysctlbyname) == expected


def test_windows_counts_neither_hyperthreads_nor_efficiency_cores():
    def record(efficiency_class, cpus):
        return struct.pack("<IIBB20xHQH6x", 0, 48, cpus.bit_count() > 1, efficiency_class, 1, cpus, 0)

    records = record(1, 0b11) + record(1, 0b1100) + b"".join(record(0, 1 << cpu) for cpu in range(4, 9))
    assert windows_cores(records, None) == 2
    assert windows_cores(records, 0b110011) == 1
    assert windows_cores(records, 0b1110000) == 3


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_this_system_is_asked():
    script = """
import ctypes, os, sys
from qcandle.cores import thread_count
if sys.platform == "win32":
    ctypes.WinDLL("kernel32").SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
else:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
os.cpu_count = lambda: 999
print(thread_count(None))
"""
    assert run_python("-c", script).stdout == "1\n"
    assert 1 <= thread_count(None) <= os.cpu_count()
