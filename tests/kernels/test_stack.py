"""A frame of many pages touches them in order: Windows grows a stack only so, and elsewhere it keeps the guard."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qcandle.kernels import compiler, ir, target
from qcandle.kernels.control import loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.memory import local

WORDS = 32_000


@kernel
def _reverse(values):
    scratch = local(np.int64, WORDS)
    for index in loop(values.shape[0]):  # from the end that is furthest from the caller's frame
        scratch[index] = values[index]
    for index in loop(values.shape[0]):
        values[index] = scratch[values.shape[0] - 1 - index]


def test_a_large_frame_on_a_fresh_stack():
    values = np.arange(WORDS, dtype=np.int64)
    task = _reverse(values)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(task.function(0)).result()
    assert values.tolist() == list(reversed(range(WORDS)))


@pytest.mark.parametrize(
    ("triple", "probe"),
    [
        ("x86_64-unknown-linux-gnu", r"subq\s+\$4096, %rsp\s+movq\s+\$0, \(%rsp\)"),
        ("x86_64-pc-windows-msvc", r"__chkstk"),
        ("aarch64-unknown-linux-gnu", r"(str|ldr)\s+xzr, \[sp\]"),
        ("aarch64-pc-windows-msvc", r"(str|ldr)\s+xzr, \[sp\]"),
        ("arm64-apple-darwin23.0.0", r"(str|ldr)\s+xzr, \[sp\]"),
    ],
)
def test_every_system_probes_a_large_frame(triple, probe, monkeypatch):
    monkeypatch.setattr(target, "host_triple", lambda: triple)
    with target.using(target.TARGETS["portable"]), ir.writing() as function:
        ir.statement(f"call void %use(i64 {local(np.int64, WORDS).address.name})")
        assert re.search(probe, compiler.assembly(function.module("large", "ptr %use")))
