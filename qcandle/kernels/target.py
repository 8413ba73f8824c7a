"""The instruction sets that kernels are compiled for, and the choice among them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from qcandle.errors import InputError


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    family: str  # "x86_64", "aarch64", "nvptx64", or "" for any
    features: tuple[str, ...]  # in LLVM's spelling
    lanes: int  # 32-bit lanes in a register
    registers: int
    is_gpu: bool = False  # or a CPU that emulates one
    optimizes: bool = True  # or else compiles as fast as it can

    @property
    def integer(self) -> str:
        """The type of a loop's counter."""
        return "int32" if self.is_gpu else "int64"

    @property
    def shifts_bytes(self) -> bool:
        return "dotprod" in self.features

    @property
    def tile_rows(self) -> int:
        """Weight rows that are multiplied side by side: two registers, one row in each lane."""
        return 2 * self.lanes

    @property
    def strip(self) -> int:
        """Floats in an eighth of the registers, so that several rows of them fit beside their operands."""
        return self.lanes * self.registers // 8


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

TARGETS = {  # best first
    target.name: target
    for target in (
        Target("avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), lanes=16, registers=32),
        Target("avx512", "x86_64", _AVX512, lanes=16, registers=32),
        Target("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), lanes=8, registers=16),
        Target("avx2", "x86_64", _AVX2, lanes=8, registers=16),
        Target("arm-dot", "aarch64", ("neon", "dotprod"), lanes=4, registers=32),
        Target("portable", "", (), lanes=4, registers=16),
        Target("portable-16", "", (), lanes=16, registers=32),  # lets any machine test the widest tiles
    )
}

_override: ContextVar[Target | None] = ContextVar("target", default=None)


@cache
def host_triple() -> str:
    """LLVM's name for this process's architecture and system."""
    import llvmlite.binding as llvm

    return str(llvm.get_process_triple())


def host_family() -> str:
    return host_triple().split("-")[0].replace("arm64", "aarch64")


def triple(target: Target) -> str:
    """The architecture and system that its code is compiled for."""
    if target.family not in ("", host_family()):
        return f"{target.family}-linux-gnu"  # such code is only read
    if _is_windows_on_arm():
        return "aarch64-linux-gnu"  # LLVM aborts on Windows' frames in ELF, and Linux passes integers alike
    return host_triple()


def llvm_features(target: Target) -> str:
    reserved = ("reserve-x18",) if _is_windows_on_arm() else ()  # that register is the system's
    return ",".join(f"+{feature}" for feature in (*target.features, *reserved))


def _is_windows_on_arm() -> bool:
    return host_family() == "aarch64" and "windows" in host_triple()


def _detected_features() -> set[str]:
    if host_family() == "aarch64":  # here LLVM overlooks the dot product on Linux, and lists nothing on macOS
        known_to_numpy = import_module("numpy._core._multiarray_umath").__cpu_features__
        is_mac = "apple" in host_triple()  # every one has it, and NumPy's table there says only how NumPy was built
        return {"dotprod"} if is_mac or known_to_numpy["ASIMDDP"] else set()

    import llvmlite.binding as llvm

    return {name for name, present in llvm.get_host_cpu_features().items() if present}


@cache
def supported() -> tuple[Target, ...]:
    """The targets that this machine can run, best first."""
    # Numba's two variables are how Python users already describe a CPU to LLVM, under emulation for one.
    if described := os.environ.get("NUMBA_CPU_FEATURES"):
        features = {feature[1:] for feature in described.split(",") if feature.startswith("+")}
    elif os.environ.get("NUMBA_CPU_NAME") == "generic":
        features = set()
    else:
        features = _detected_features()
    if host_family() == "aarch64":
        features.add("neon")  # part of the architecture, so not every system lists it
    return tuple(t for t in TARGETS.values() if t.family in ("", host_family()) and features >= set(t.features))


@cache
def _default() -> Target:
    name = os.environ.get("QCANDLE_TARGET")
    for target in supported():
        if not name or name == target.name:
            return target
    names = ", ".join(target.name for target in supported())
    raise InputError(f"QCANDLE_TARGET is {name!r}, but this CPU runs only: {names}")


def current() -> Target:
    return _override.get() or _default()


@contextmanager
def using(target: Target) -> Iterator[None]:
    token = _override.set(target)
    try:
        yield
    finally:
        _override.reset(token)
