"""A graph on the CPU: each shape of step is recorded once, and then replayed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.cache import Cache, Layout
from qcandle.backends.cpu.forms import with_conversions
from qcandle.backends.cpu.fusion import fused
from qcandle.backends.cpu.placement import Placed
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.schedule import Schedule
from qcandle.backends.cpu.shape import Rooms, Shape
from qcandle.backends.cpu.step import Inputs, Step
from qcandle.backends.interface import Reading, Settings
from qcandle.graph.values import Value, by_name, flattened, ordered
from qcandle.graph.wanted import only_wanted_rows
from qcandle.kernels import compiler

if TYPE_CHECKING:
    from qcandle.tensor.qtensor import QTensor

_STEPS_KEPT = 32
_SMALL_STEP = 8  # tokens. Larger steps have large buffers, and all together may have room for only so many:
_TOKENS_KEPT = 1000
_PACKED_TOKENS_KEPT = 2048


class _Recording(NamedTuple):
    plan: Plan
    inputs: Inputs
    outputs: list[NDArray[np.float32]]


class CpuProgram:
    def __init__(
        self, results: Mapping[str, Sequence[Value]], tensors: Mapping[str, QTensor], settings: Settings
    ) -> None:
        outputs = with_conversions(fused(flattened(results)))
        order = ordered(outputs)
        self._results = by_name(outputs, results)
        self._settings = settings
        self._weights = Placed(order, tensors, settings)
        self._layout = Layout(order, settings)
        self._rooms = Rooms({matrix.format for matrix in self._weights.matrices.values()})
        self._has_slots = any(hasattr(value, "slot") for value in order)
        self._schedules: dict[tuple[str, bool], Schedule] = {}
        self._idle: dict[Shape, _Recording] = {}  # least recently used first. A thread takes one out to run it.

    def new_cache(self) -> Cache:
        return Cache(self._layout)

    def run(self, readings: Sequence[Reading], result: str) -> list[NDArray[np.float32]]:
        shape = self._shape(readings, result)
        recording = self._idle.pop(shape, None) or self._record(shape)
        recording.inputs.fill(readings)
        recording.plan.run(recording.inputs.sizes)
        rows = sum(reading.outputs for reading in readings)
        values = self._results[result]
        outputs = [
            _copied(out[: rows * v.extent.rows_per_token]) for v, out in zip(values, recording.outputs, strict=True)
        ]
        self._idle[shape] = recording
        return outputs

    def prepare(self, readings: Sequence[Reading], result: str) -> None:
        shape = self._shape(readings, result)
        if shape not in self._idle:
            self._idle[shape] = self._record(shape)

    def _shape(self, readings: Sequence[Reading], result: str) -> Shape:
        if self._has_slots or any(reading.outputs < len(reading.ids) for reading in readings):
            return Shape.of(readings, result, self._rooms)
        return Shape.packed(sum(reading.outputs for reading in readings), result)

    def _schedule(self, shape: Shape) -> Schedule:
        key = result, wants_all = shape.result, shape.wants_all
        if key not in self._schedules:
            outputs = self._results[result]
            self._schedules[key] = Schedule(outputs if wants_all else only_wanted_rows(outputs), self._weights)
        return self._schedules[key]

    def _make_room(self, shape: Shape) -> None:
        spare = (_PACKED_TOKENS_KEPT if shape.is_packed else _TOKENS_KEPT) - shape.tokens
        for age, old in enumerate(reversed(list(self._idle)), 1):
            is_large = old.tokens > _SMALL_STEP
            if age >= _STEPS_KEPT or (is_large and old.tokens > spare):
                self._idle.pop(old, None)
            elif is_large:
                spare -= old.tokens

    def _record(self, shape: Shape) -> _Recording:
        self._make_room(shape)
        schedule = self._schedule(shape)
        threads = self._settings.threads
        with compiler.reporting(self._settings.progress):
            step = schedule.recorded(lambda: Step(shape, self._weights, self._layout, threads), threads)
        return _Recording(step.plan, step.inputs, [step[output][:, : output.width] for output in schedule.outputs])


def _copied(output: NDArray[np.float32]) -> NDArray[np.float32]:
    if output.size and output.flags.c_contiguous:  # NumPy would give up the GIL to copy it
        return np.frombuffer(bytearray(output.data), np.float32).reshape(output.shape)
    return output.copy()
