"""`Plan`: jobs recorded once by Python, and replayed natively as often as wanted."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qcandle.cpu.kernel import Task
from qcandle.cpu.memory import zeros
from qcandle.cpu.pool import JOB, TASK, shared_pool

T = TypeVar("T")

# In multiply-adds. Getting the GIL back from a busy thread takes 5 ms, so short plans keep it. Long ones come
# back to Python between slices, where Ctrl-C is noticed.
_SHORT_PLAN, _SLICE = 2e9, 3e10


class Job(NamedTuple):
    name: str
    tasks: tuple[tuple[Task, int], ...]  # each with its number of units
    cost: float

    @property
    def units(self) -> int:
        return sum(units for _, units in self.tasks)


_profiler: ContextVar[Callable[[Job, float], None] | None] = ContextVar("profiler", default=None)


@contextmanager
def profiling(profiler: Callable[[Job, float], None]) -> Iterator[None]:
    """Call `profiler` with every job that runs, and its seconds."""
    token = _profiler.set(profiler)
    try:
        yield
    finally:
        _profiler.reset(token)


class Plan:
    """Not to be added to once it has run, nor run by two threads at once."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._jobs: list[Job] = []
        self._kept: dict[Hashable, Any] = {}

    def add(self, name: str, *tasks: tuple[Task, int], cost: float = 0) -> None:
        """A job whose units, of all its tasks, may run in any order and at once. `cost` is in multiply-adds."""
        self._jobs.append(Job(name, tasks, cost))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]  # type: ignore[no-any-return]

    def scratch(self, name: Hashable, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        """A buffer, zero at first, that every layer asking by the same name shares."""
        return self.once((name, shape), lambda: zeros(dtype, *shape))

    @cached_property
    def _table(self) -> NDArray[np.void]:
        tasks = np.array([(t.entry, t.arguments, units) for job in self._jobs for t, units in job.tasks], TASK)
        self._kept[TASK] = tasks
        address, jobs = tasks.ctypes.data, []
        for job in self._jobs:
            jobs.append((address, job.units))
            address += len(job.tasks) * TASK.itemsize
        return np.array(jobs, JOB)

    @cached_property
    def _slices(self) -> tuple[list[tuple[int, int]], bool]:
        slices, first, cost = [], 0, 0.0
        for stop, job in enumerate(self._jobs, 1):
            cost += job.cost
            if cost >= _SLICE or stop == len(self._jobs):
                slices.append((first, stop))
                first, cost = stop, 0.0
        return slices, sum(job.cost for job in self._jobs) < _SHORT_PLAN

    def run(self) -> None:
        pool, table, (slices, is_short) = shared_pool(self.threads), self._table, self._slices
        if profiler := _profiler.get():
            marks = [time.perf_counter()]
            for index in range(len(table)):
                pool.run(table, index, index + 1, hold_gil=True)
                marks.append(time.perf_counter())
            for job, start, end in zip(self._jobs, marks, marks[1:], strict=False):
                profiler(job, end - start)
            return
        for first, stop in slices:
            pool.run(table, first, stop, hold_gil=is_short)


def run_once(task: Task, units: int, threads: int, *, cost: float) -> None:
    plan = Plan(threads)
    plan.add("", (task, units), cost=cost)
    plan.run()
