"""The pass that trades time for memory: the backward pass computes values again, so that they need not be kept."""

from collections.abc import Sequence

from qcandle.graph.operations import Apply, Columns, HeadNorm, Join, Norm, ScaleRows, SoftCap, Spread
from qcandle.graph.values import Add, Multiply, Scale, Value, ordered, readers_of

_CHEAP = Apply, Columns, HeadNorm, Join, Multiply, Norm, Scale, ScaleRows, SoftCap, Spread


def costly_values(output: Value) -> set[Value]:
    """With these kept, no product and no attention is computed twice."""
    return {value for value in ordered([output]) if not isinstance(value, _CHEAP)}


def residuals(output: Value) -> set[Value]:
    """The values that a branch starts from and is added to. With only these kept, each branch is computed twice."""
    readers = readers_of(ordered([output]))
    return {value for value, its in readers.items() if len(its) > 1 and any(isinstance(one, Add) for one in its)}


def recomputed(gradients: Sequence[Value], output: Value, kept: set[Value]) -> list[Value]:
    """The same gradients. Of the forward pass to `output` they read only what is `kept`, and copies of the rest.

    A copy is another node, so it is computed when it is first needed, and the original dies in the forward pass.
    """
    forward = set(ordered([output]))
    new = {value: value for value in kept}
    for value in ordered(gradients):
        if value in new:
            continue
        new[value] = value.with_inputs(new.__getitem__)
        if value in forward and new[value] is value:
            new[value] = type(value)(**value.fields())
    return [new[gradient] for gradient in gradients]
