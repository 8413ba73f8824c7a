"""Looking up each lane in a constant table."""

import hashlib
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.kernels import ir, target
from qcandle.kernels.maths import by_register
from qcandle.kernels.memory import View
from qcandle.kernels.vector import Vec, call, concatenate, constant, where

_PERMUTED = 64  # 16-bit entries that one AVX-512 permutation chooses from
_MOST_PERMUTED = 1024  # for a longer table, the gather instruction is faster


def in_memory(table: NDArray[Any]) -> View:
    name = f"@table_{hashlib.sha256(table.tobytes()).hexdigest()[:16]}"
    entries = constant(table, table.dtype)
    ir.function().header[f"{name} = private constant {entries}, align 64"] = None
    return View(name, table.dtype, table.shape, (table.itemsize,))


def _permute(table: View, indices: Vec, start: int, size: int) -> Vec:
    if size == _PERMUTED:
        low, high = (table[first : first + size // 2] for first in (start, start + size // 2))
        return call("llvm.x86.avx512.vpermi2var.hi.512", np.uint16, 32, low, indices, high)
    lower, upper = (_permute(table, indices, first, size // 2) for first in (start, start + size // 2))
    return where((indices & (size // 2)).differs(0), upper, lower)


def _x86_gather(table: View, indices: Vec) -> Vec:
    name = "avx2.gather.d.d.256"
    mask = constant(-1, np.int32, 8)
    scale = "i8 4"
    if indices.lanes == 16:
        name = "avx512.mask.gather.dpi.512"
        mask = constant(True, bool, 16)
        scale = "i32 4"
    arguments = f"{constant(0, np.uint32, indices.lanes)}, {table.pointer}, {indices}, {mask}, {scale}"
    return Vec(ir.value(f"call {indices.type} @llvm.x86.{name}({arguments})"), np.uint32, indices.lanes)


def gather(table: NDArray[np.uint16], indices: Vec) -> Vec:
    """`table[indices]` as uint32, for int32 indices that are in range. The table's length is a power of two."""
    chosen = target.current()
    if chosen.family != "x86_64" or chosen.is_gpu or indices.lanes != chosen.tile_rows:
        return concatenate([in_memory(table)[index] for index in indices.split(1)]).astype(np.uint32)
    if chosen.lanes == 16 and len(table) <= _MOST_PERMUTED:
        return _permute(in_memory(table), indices.astype(np.uint16), 0, len(table)).astype(np.uint32)
    return by_register(partial(_x86_gather, in_memory(table.astype(np.uint32))), indices)
