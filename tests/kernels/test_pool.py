import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qcandle.backends.cpu.plan import Plan, sharing_the_gil
from qcandle.cores import thread_count, usable_cores
from qcandle.errors import InputError
from qcandle.kernels.kernel import kernel


@kernel
def _follow(unit, /, source, out):
    out[unit] = source[(unit + 1) % source.shape[0]] + 1


def relay(threads, rounds):
    """Each job reads what other units of the last one wrote, so a lost, late or repeated unit shows."""
    buffers, plan = np.zeros((2, 11), np.int64), Plan(threads)
    for job in range(1000):
        source, out, cut = buffers[job % 2], buffers[1 - job % 2], 1 + job % 10
        plan.add("", (_follow(source, out), cut), (_follow(source, out[cut:]), 11 - cut))
    for _ in range(rounds):
        plan.run()
    return buffers[0].tolist() == [1000 * rounds] * 11


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_unit_runs_once_and_in_its_job(threads):
    assert relay(threads, 100)


@pytest.mark.slow
def test_millions_of_jobs_on_more_threads_than_cores():
    assert relay(2 * os.cpu_count() + 1, 3000)


def test_callers_share_a_pool():
    def call(_):
        with sharing_the_gil():
            return relay(3, 30)

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(call, range(4)))


def test_workers_park_when_there_is_no_work():
    from qcandle.backends.cpu.pool import shared_pool

    assert relay(4, 1)
    seats, deadline = shared_pool(4)._post.owners[1][0].seats, time.monotonic() + 60
    while not seats["parked"][1:].all():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert relay(4, 1)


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
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }
    for name, text in (files | siblings).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(set(range(8)), tmp_path) == expected
    assert usable_cores({0, 4}, tmp_path) == 1


@pytest.mark.parametrize("threads", [0, -1, 1.5, 10**6])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(InputError, match="threads"):
        thread_count(threads)
