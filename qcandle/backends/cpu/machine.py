"""This machine's name and its two ceilings: how fast it reads memory, and how fast it multiplies bytes."""

import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.prefetch import REQUESTS
from qcandle.kernels import target
from qcandle.kernels.arguments import Array
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.dots import Dot
from qcandle.kernels.kernel import Task, kernel
from qcandle.kernels.memory import span, zeros
from qcandle.kernels.vector import Vec, constant

_MEMORY_BYTES = 1 << 30  # far more than any cache
_UNIT_BYTES = 1 << 18
_PREFETCHES = (), ((2048, 2),), ((8192, 2),), REQUESTS
_DOT_ROUNDS = 20_000
_DOT_UNITS = 32
_DOT_WORDS = 8


_Words = Annotated[Any, Array(np.int32, 2)]


def describe() -> str:
    """The CPU's marketing name, its core design as LLVM knows it, and the target in use."""
    import llvmlite.binding as llvm

    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name} ({llvm.get_host_cpu_name()}), {target.current().name}"


@kernel
def _read(unit: Vec, /, memory: _Words, out: _Words, *, requests: tuple[tuple[int, int], ...]) -> None:
    seen = Variable(constant(0, np.int32, 32))
    for start in loop(0, memory.shape[1], 32):
        for ahead, level in requests:
            memory[unit].prefetch(4 * start + ahead, 128, level=level)
        seen.value ^= memory[unit, span(start, 32)]
    out[unit, span(0, 32)] = seen.value


@kernel
def _multiply(unit: Vec, /, operands: _Words, out: _Words, *, tokens: int) -> None:
    """Nothing but four-bit dot products, on operands in the first level of cache."""
    rows = target.current().tile_rows
    sums = [Variable(constant(0, np.int32, rows)) for _ in range(tokens)]
    for turn in loop(_DOT_ROUNDS):
        words = operands[turn % 2]
        dots = [Dot((0, 15), rows, so_far.value) for so_far in sums]
        for word in range(_DOT_WORDS):
            for token, dot in enumerate(dots):
                dot.add(words[span(word * rows, rows)], words[512 + token * _DOT_WORDS + word])
        for so_far, dot in zip(sums, dots, strict=True):
            so_far.value = dot.result()
    for so_far in sums:
        out[unit, span(0, rows)] ^= so_far.value


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Ceilings:
    """They can be measured again and again, since on a shared machine they move."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        memory = zeros(np.int32, _MEMORY_BYTES // _UNIT_BYTES, _UNIT_BYTES // 4)
        memory[:] = 1  # untouched pages would all be one page of zeros
        out = zeros(np.int32, len(memory), 32)
        self._readers = [self._plan(_read(memory, out, requests=each), len(memory)) for each in _PREFETCHES]

        units = _DOT_UNITS * threads
        tokens = 6 if target.current().registers == 32 else 4
        task = _multiply(zeros(np.int32, 2, 1024), zeros(np.int32, units, 32), tokens=tokens)
        self._multiplier = self._plan(task, units)
        self._multiply_adds = units * _DOT_ROUNDS * _DOT_WORDS * tokens * target.current().tile_rows * 4

    def _plan(self, task: Task, units: int) -> Plan:
        plan = Plan(self._threads)
        plan.add("ceiling", (task, units))
        return plan

    def memory(self) -> float:
        """Bytes per second, with the best way of prefetching."""
        return _MEMORY_BYTES / min(seconds(reader.run) for reader in self._readers)

    def arithmetic(self) -> float:
        """Multiply-adds of bytes per second."""
        return self._multiply_adds / min(seconds(self._multiplier.run) for _ in range(3))
