"""Kernels for other systems are compiled here. One symbol that a system lacks would end the process there."""

import json
import re

import pytest
from support import cross, talker, tiny
from support.processes import run_python

from qcandle.kernels import compiler, target

MAC = "arm64-apple-darwin23.0.0"
WINDOWS = "x86_64-pc-windows-msvc-elf"  # llvmlite asks for ELF there
WINDOWS_ON_ARM = "aarch64-pc-windows-msvc-elf"

# LLVM looks for a symbol in the process. These are in every C library; its maths and a compiler's helpers may not be.
MEMORY = {"memcpy", "memmove", "memset"}
RESOLVED = {MAC: MEMORY | {"bzero"}, WINDOWS: MEMORY | {"__chkstk"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Between them they have attention, recurrences and experts."""
    folder = tmp_path_factory.mktemp("systems")
    return [tiny.write(folder / name, *talker.contents(name), matrices="Q4_0") for name in ("qwen35", "mixtral")]


@pytest.mark.parametrize(
    ("triple", "target_name"),
    [
        (MAC, "arm-dot"),
        pytest.param(WINDOWS_ON_ARM, "arm-dot", marks=pytest.mark.slow),
        pytest.param(WINDOWS, "avx2", marks=pytest.mark.slow),
        pytest.param(WINDOWS, "portable", marks=pytest.mark.slow),
        pytest.param("aarch64-unknown-linux-gnu", "arm-dot", marks=pytest.mark.slow),
        pytest.param("x86_64-unknown-linux-gnu", "portable", marks=pytest.mark.slow),
    ],
)
def test_a_models_kernels_need_only_symbols_that_resolve(triple, target_name, models):
    done = run_python(cross.__file__, triple, target_name, *models)
    assert done.returncode == 0, done.stderr
    needs = json.loads(done.stdout)
    assert len(needs) > 10
    resolved = RESOLVED.get(triple, MEMORY)
    assert {kernel: symbols for kernel, symbols in needs.items() if set(symbols) - resolved} == {}


@pytest.mark.parametrize("triple", [MAC, WINDOWS])
def test_a_call_that_llvm_adds_is_noticed(triple):
    source = "define float @sine(float %x) {\n%y = call float @llvm.sin.f32(float %x)\nret float %y\n}"
    assert cross.outside_symbols(triple, "portable", lambda: source) == ["sinf"]


@pytest.mark.parametrize(("triple", "is_free"), [("aarch64-unknown-linux-gnu", True), (WINDOWS_ON_ARM, False)])
def test_windows_on_arm_keeps_its_register(triple, is_free, monkeypatch):
    loads = [f"%v{index} = load volatile i64, ptr %place" for index in range(30)]
    stores = [f"store volatile i64 %v{index}, ptr %place" for index in range(30)]
    source = "\n".join(["define void @crowded(ptr %place) {", *loads, *stores, "ret void", "}"])
    monkeypatch.setattr(target, "host_triple", lambda: triple)
    with target.using(target.TARGETS["arm-dot"]):
        assert bool(re.search(r"\bx18\b", compiler.assembly(source))) == is_free


@pytest.mark.parametrize(
    ("triple", "numpy_sees_it", "expected"),
    [
        ("aarch64-unknown-linux-gnu", True, "arm-dot"),
        ("aarch64-unknown-linux-gnu", False, "portable"),
        (MAC, False, "arm-dot"),
    ],
)
def test_the_choice_on_arm(triple, numpy_sees_it, expected, monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    monkeypatch.setattr(target, "host_triple", lambda: triple)
    monkeypatch.setattr("numpy._core._multiarray_umath.__cpu_features__", {"ASIMDDP": numpy_sees_it})
    assert target.supported.__wrapped__()[0].name == expected
