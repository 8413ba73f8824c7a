"""How values are laid out. Products read `Activations`, and everything else reads float rows.

The operations that usually come before a product write activations at once. Elsewhere a conversion is put in.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from qcandle.backends.cpu.fused import Activated, Attention, Product, each_projection
from qcandle.backends.cpu.placement import Placed
from qcandle.backends.cpu.products.activations import Forms
from qcandle.graph.operations import Norm, Spread
from qcandle.graph.values import Value, rewritten
from qcandle.graph.wanted import Wanted

_WRITE_ACTIVATIONS = Norm, Activated, Attention, Spread
_READ_ACTIVATIONS = Product, Activated, Spread  # as their `x`


class Prepared(Value):
    """Float rows, as activations."""

    x: Value


class Unpacked(Value):
    """Activations, as float rows."""

    x: Value


def is_activations(value: Value) -> bool:
    return is_activations(value.x) if isinstance(value, Wanted) else isinstance(value, (*_WRITE_ACTIVATIONS, Prepared))


def with_conversions(outputs: Sequence[Value]) -> list[Value]:
    """Outputs are float rows."""
    unpacked, prepared = cache(Unpacked), cache(Prepared)

    def as_rows(value: Value) -> Value:
        return unpacked(value) if is_activations(value) else value

    def convert(value: Value) -> Value:
        changes: dict[str, Value] = {}
        for name, read in value.named_inputs():
            if name == "x" and isinstance(value, _READ_ACTIVATIONS):
                if not is_activations(read):
                    changes[name] = prepared(read)
            elif is_activations(read):
                changes[name] = unpacked(read)
        return value.changed(**changes)

    return [as_rows(output) for output in rewritten(outputs, convert)]


def needed_forms(order: Sequence[Value], weights: Placed) -> dict[Value, Forms]:
    """For each value that is laid out as activations, the forms that its readers need."""
    needed: dict[Value, Forms] = defaultdict(lambda: Forms(0))
    for value in reversed(order):
        match value:
            case Product(x) | Activated(x):
                for projection, _ in each_projection([value]):
                    needed[x] |= Forms.read_by(weights.matrices[projection.weight].format)
            case Unpacked(x):
                needed[x] |= Forms.FLOATS
            case Spread(x) | Wanted(x) if is_activations(x):  # they copy each form as it is
                needed[x] |= needed[value]
    return dict(needed)
