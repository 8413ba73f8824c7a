"""The nodes of a graph, and how to walk and rewrite one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

Node = TypeVar("Node", bound=Hashable)
RowChoice = slice | NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Parameter:
    """A named tensor, or some of its rows. It has no numbers: a device finds those by the name."""

    name: str
    shape: tuple[int, ...]  # of the rows that are chosen
    rows: RowChoice | None = None

    def part(self, rows: RowChoice | None) -> Parameter:
        if rows is None:
            return self
        assert self.rows is None
        return Parameter(self.name, (len(np.arange(self.shape[0])[rows]), *self.shape[1:]), rows)


class Extent(NamedTuple):
    """A value's shape, short of the number of tokens."""

    width: int
    rows_per_token: int = 1  # more than one on the way through experts
    wanted_only: bool = False  # it has rows only for the tokens whose results were asked for


@dataclass_transform(eq_default=False, frozen_default=True)
class Value:
    """A matrix with a row for each token, and how it is computed.

    Each subclass is an operation, and a dataclass that never changes. Its fields that hold values are its inputs.
    """

    needs_all_rows: ClassVar[bool] = False  # it depends on positions, or passes something between tokens
    has_rows: ClassVar[bool] = True  # False for one that stands for a part of the cache

    if TYPE_CHECKING:
        inputs: ClassVar[tuple[Value, ...]]
        extent: ClassVar[Extent]

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, repr=False)  # frozen only to the type checker: the real thing would slow each start

    def __post_init__(self) -> None:
        fields = vars(self)
        fields["inputs"] = tuple([field for field in fields.values() if isinstance(field, Value)])
        fields["extent"] = self._extent()

    def _extent(self) -> Extent:
        return self.inputs[0].extent

    @property
    def width(self) -> int:
        return self.extent.width

    def parameters(self) -> Iterator[Parameter]:
        return _parameters_in(vars(self).values())

    def named_inputs(self) -> list[tuple[str, Value]]:
        return [(name, field) for name, field in vars(self).items() if isinstance(field, Value)]

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}  # type: ignore[attr-defined]

    def changed(self, **changes: Any) -> Self:
        return type(self)(**self.fields() | changes) if changes else self

    def with_inputs(self, change: Callable[[Value], Value]) -> Self:
        return self.changed(**{name: new for name, old in self.named_inputs() if (new := change(old)) is not old})

    def __add__(self, other: Value) -> Value:
        return Add(self, other)

    def __mul__(self, other: Value | float) -> Value:
        return Multiply(self, other) if isinstance(other, Value) else Scale(self, float(other))


def _parameters_in(fields: Iterable[object]) -> Iterator[Parameter]:
    for field in fields:
        if isinstance(field, Parameter):
            yield field
        elif isinstance(field, tuple):
            yield from _parameters_in(field)


class _Elementwise(Value):
    x: Value
    y: Value

    def _extent(self) -> Extent:
        assert self.x.extent == self.y.extent
        return self.x.extent


class Add(_Elementwise):
    """x + y"""


class Multiply(_Elementwise):
    """x * y, element by element."""


class Scale(Value):
    """x * factor"""

    x: Value
    factor: float


def depth_first(roots: Sequence[Node], children: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """All that the roots lead to, each after its children. It uses no recursion, since models are deep."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, children_are_done = stack.pop()
        if children_are_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(child, False) for child in reversed(children(node))]
    return order


def ordered(outputs: Sequence[Value]) -> list[Value]:
    """The values that the outputs depend on, each after its inputs. Dead values are thereby left out."""
    return depth_first(outputs, lambda value: value.inputs)


def readers_of(order: Iterable[Value]) -> defaultdict[Value, list[Value]]:
    readers = defaultdict(list)
    for value in order:
        for read in value.inputs:
            readers[read].append(value)
    return readers


def rewritten(outputs: Sequence[Value], rule: Callable[[Value], Value]) -> list[Value]:
    """A new graph, in which each value is what `rule` makes of it once its inputs have been rewritten."""
    new: dict[Value, Value] = {}
    for value in ordered(outputs):
        new[value] = rule(value.with_inputs(new.__getitem__))
    return [new[output] for output in outputs]


def flattened(results: Mapping[str, Sequence[Value]]) -> list[Value]:
    """All of a graph's outputs, so that a pass sees what they share."""
    return [value for values in results.values() for value in values]


def by_name(outputs: Sequence[Value], results: Mapping[str, Sequence[Value]]) -> dict[str, list[Value]]:
    """What a pass made of `flattened(results)`, under the same names."""
    rest = iter(outputs)
    return {name: list(islice(rest, len(values))) for name, values in results.items()}
