"""The operations that this device has one kernel for, where a model's graph has several."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from qcandle.backends.preparation import Preparation
from qcandle.graph.operations import (
    DeltaRule,
    Function,
    HeadNorm,
    Heads,
    MemorySlot,
    Route,
    Scan,
    Sharpening,
    StateSlot,
)
from qcandle.graph.values import Extent, Parameter, Value


class Projection(NamedTuple):
    """x @ weight.T * gain + bias + reduced @ update.T"""

    weight: Parameter
    bias: Parameter | None
    gain: Parameter | None
    update: Parameter | None = None
    heads: int = 1  # that each have a matrix of their own

    @property
    def rows(self) -> int:
        return self.heads * self.weight.shape[-2]


class Product(Value):
    """soft_cap(projection(x), cap) + addend. With `routes`, each row goes through its own expert."""

    x: Value
    projection: Projection
    routes: Route | None = None
    reduced: Value | None = None
    cap: float | None = None
    addend: Value | None = None

    def _extent(self) -> Extent:
        return self.x.extent._replace(width=self.projection.rows)

    @property
    def is_bare(self) -> bool:
        return self.cap is None and self.addend is None

    @property
    def is_plain(self) -> bool:
        """Whether it is only x @ weight.T."""
        return (
            self.is_bare and self.routes is None and self.projection == Projection(self.projection.weight, None, None)
        )


class Activated(Value):
    """function(first(x)) * second_function(second(x))"""

    x: Value
    routes: Route | None
    function: Function
    first: Projection
    first_reduced: Value | None
    second: Projection | None = None
    second_reduced: Value | None = None
    second_function: Function | None = None

    def _extent(self) -> Extent:
        return self.x.extent._replace(width=self.first.rows)


def each_projection(values: Iterable[Value]) -> Iterator[tuple[Projection, Value | None]]:
    """Each with the product that its update multiplies."""
    for value in values:
        if isinstance(value, Product):
            yield value.projection, value.reduced
        elif isinstance(value, Activated):
            yield value.first, value.first_reduced
            if value.second:
                yield value.second, value.second_reduced


class AddedNorm(Value):
    """Norm(x) + addend"""

    x: Value
    weight: Parameter
    bias: Parameter | None
    epsilon: float
    centered: bool
    addend: Value


class GatedHeadNorm(HeadNorm):
    """HeadNorm(x) * function(gate)"""

    gate: Value
    function: Function


class Store(Value):
    """`Remember`, of keys that are first prepared."""

    keys: Value
    values: Value
    slot: MemorySlot
    key_preparation: Preparation
    needs_all_rows = True
    has_rows = False


class Attention(Value):
    """Attend(prepared queries) * sigmoid(gate), after a `Store` of its own, or else another's `memory`."""

    queries: Value
    query_preparation: Preparation
    slot: MemorySlot
    heads: Heads
    scale: float
    window: int | None
    cap: float | None
    sharpening: Sharpening
    sinks: Parameter | None
    chunked: bool
    memory: Value | None = None
    keys: Value | None = None
    values: Value | None = None
    key_preparation: Preparation = Preparation()
    gate: Value | None = None

    def _extent(self) -> Extent:
        return self.queries.extent._replace(width=self.heads.query * self.heads.value_size)

    @property
    def needs_all_rows(self) -> bool:  # type: ignore[override]
        return self.memory is None


class Convolution(Value):
    """function(Convolve(x * before)) * after"""

    x: Value
    taps: Parameter
    slot: StateSlot
    bias: Parameter | None
    before: Value | None = None
    function: Function | None = None
    after: Value | None = None
    needs_all_rows = True


class Delta(DeltaRule):
    """`DeltaRule`, with its queries, keys and values taken from these columns on."""

    starts: tuple[int, ...]


class GatedScan(Scan):
    """Scan * silu(gate), with `starts` as in `Delta`."""

    starts: tuple[int, ...]
    gate: Value | None = None


class AddedCombine(Value):
    """Combine(x) + addend"""

    x: Value
    routes: Route
    weighted: bool
    addend: Value

    def _extent(self) -> Extent:
        return self.addend.extent
