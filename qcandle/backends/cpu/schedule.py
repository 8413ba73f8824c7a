"""`Schedule`: a fused graph's stages and buffers. It holds for any number of tokens."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from qcandle.backends.cpu import layers
from qcandle.backends.cpu.counts import RowRange
from qcandle.backends.cpu.forms import needed_forms
from qcandle.backends.cpu.fused import AddedCombine, AddedNorm, Convolution, Product, Store, each_projection
from qcandle.backends.cpu.layers.experts import new_routes
from qcandle.backends.cpu.placement import Placed
from qcandle.backends.cpu.products.activations import new_activations, new_rows
from qcandle.backends.cpu.step import Step
from qcandle.graph.buffers import Stage, in_stages, shared_buffers
from qcandle.graph.operations import Apply, HeadNorm, Rotate, Route, ScaleRows, SoftCap
from qcandle.graph.values import Add, Multiply, Scale, Value, ordered
from qcandle.kernels.kernel import compiled_together

AnyStep = TypeVar("AnyStep", bound=Step)

_ADD_IN_PLACE = Product, AddedNorm, AddedCombine
_WORK_IN_PLACE = Add, Multiply, Scale, ScaleRows, Apply, SoftCap, HeadNorm, Rotate, Convolution


class Schedule:
    def __init__(self, outputs: Sequence[Value], weights: Placed) -> None:
        order = ordered(outputs)
        self.outputs = outputs
        self._forms = needed_forms(order, weights)
        self._reduced = {reduced for _, reduced in each_projection(order)}
        self._stages = in_stages(outputs, self._companions)
        self._owners = shared_buffers(self._stages, outputs, self._kind, self._overwritable)

    def _companions(self, value: Value) -> Hashable:
        """The products of one input are one job. Those that the others' updates need are a job before it."""
        if isinstance(value, Product) and value.addend is None:
            if value in self._reduced and value.reduced is not None:  # an update's factor that has an update itself
                return value
            return value.x, value.routes, value in self._reduced
        return value

    def _overwritable(self, value: Value) -> Value | None:
        if isinstance(value, _ADD_IN_PLACE):
            return value.addend
        return value.x if isinstance(value, _WORK_IN_PLACE) else None

    def _kind(self, value: Value) -> Hashable:
        if isinstance(value, Route):
            return value.extent, value.used
        return Store if isinstance(value, Store) else (value.extent, self._forms.get(value))

    def _new_buffer(self, value: Value, rows: RowRange) -> Any:
        if value in self._forms:
            return new_activations(rows.room, value.width, self._forms[value])
        if isinstance(value, Route):
            return new_routes(rows, value.width, value.used)
        return None if isinstance(value, Store) else new_rows(rows.room, value.width)

    def recorded(self, new_step: Callable[[], AnyStep], threads: int) -> AnyStep:
        """A step with all its jobs. So many threads compile the kernels that are new."""
        return compiled_together(lambda: self._with_jobs(new_step()), threads)

    def _with_jobs(self, step: AnyStep) -> AnyStep:
        for stage in self._stages:
            rows = step.rows(stage[0])
            for value in stage:
                owner = self._owners[value]
                step.buffers[value] = self._new_buffer(value, rows) if owner is value else step[owner]
            self._record(step, stage)
        return step

    def _record(self, step: Step, stage: Stage) -> None:
        layers.record(step, stage)
