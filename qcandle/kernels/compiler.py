"""LLVM text to machine code in this process, through a cache on disk."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from qcandle.kernels import target
from qcandle.progress import Progress
from qcandle.storage import cache_folder, replacing

_KERNEL_PACKAGES = ("kernels", "quant", "backends", "tensor", "generation")
_DIGEST_BYTES = 32

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a compilation
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_observers: ContextVar[tuple[Callable[[float], None], ...]] = ContextVar("observers", default=())


@contextmanager
def observing(observer: Callable[[float], None]) -> Iterator[None]:
    """Call `observer` with the seconds that each kernel took, if it was not in the cache."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


def reporting(progress: Progress) -> AbstractContextManager[None]:
    compiled = count(1)
    return observing(lambda _: progress("compile", next(compiled), 0))


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _machine(chosen: target.Target) -> Any:
    llvm = _llvm()
    triple = llvm.get_process_triple() if chosen.family in ("", target.host_family()) else f"{chosen.family}-linux-gnu"
    features = ",".join(f"+{feature}" for feature in chosen.features)
    return llvm.Target.from_triple(triple).create_target_machine(features=features, opt=2, jit=True)


def _optimized(source: str, machine: Any) -> Any:
    llvm = _llvm()
    module = llvm.parse_assembly(source)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def assembly(source: str) -> str:
    """What the current target's machine code looks like. This CPU need not be able to run it."""
    with _lock:
        machine = _machine(target.current())
        return str(machine.emit_assembly(_optimized(source, machine)))


@cache
def _engine() -> Any:
    import ctypes

    engine = _llvm().create_mcjit_compiler(_llvm().parse_assembly(""), _machine(target.TARGETS["portable"]))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # workers may still be in its code while Python exits
    return engine


@cache
def _version() -> str:
    """Changes with anything that could change a kernel."""
    digest = hashlib.sha256(f"{_llvm().llvm_version_info} {_llvm().get_process_triple()}".encode())
    for package in _KERNEL_PACKAGES:
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _cached(path: Path) -> bytes | None:
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == hashlib.sha256(entry[_DIGEST_BYTES:]).digest():
            return entry[_DIGEST_BYTES:]
    return None


def _compile(source: Callable[[str], str], symbol: str, path: Path) -> bytes:
    start = time.perf_counter()
    machine = _machine(target.current())
    code: bytes = machine.emit_object(_optimized(source(symbol), machine))
    with suppress(OSError):  # without a cache, the next run compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
    for observer in _observers.get():
        observer(time.perf_counter() - start)
    return code


def load(name: str, identity: str, source: Callable[[str], str]) -> int:
    """The address of the kernel that `identity` describes. `source(symbol)` writes it if no cache has it."""
    with _lock:
        symbol = f"{name}_{hashlib.sha256(f'{target.current()} {identity}'.encode()).hexdigest()[:24]}"
        if not _engine().get_function_address(symbol):
            path = cache_folder() / "kernels" / _version() / symbol
            code = _cached(path) or _compile(source, symbol, path)
            _engine().add_object_file(_llvm().ObjectFileRef.from_data(code))
            _engine().finalize_object()
        return int(_engine().get_function_address(symbol))
