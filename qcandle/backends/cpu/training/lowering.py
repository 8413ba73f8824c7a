"""The operations that training has kernels of its own for, and the pass that puts them in a graph."""

from collections.abc import Collection, Sequence

from qcandle.graph.backward import AttendBack, CapSlope, LinearBack, NormWeightGradient, Slope, VectorGradient
from qcandle.graph.operations import Attend, Columns, Remember
from qcandle.graph.values import Add, Extent, Multiply, Parameter, Value, ordered, readers_of, rewritten


class WholeAttend(Value):
    """`Attend` over whole texts, with no cache. One more column for each head has the log of its softmax's total."""

    queries: Value
    keys: Value
    values: Value
    sinks: Parameter | None
    settings: tuple[Attend]  # in a tuple it is no input

    def _extent(self) -> Extent:
        (attend,) = self.settings
        return Extent(attend.width + attend.heads.query)


class WholeAttendBack(Value):
    """`AttendBack`, from the inputs and the `result` of a `WholeAttend`."""

    queries: Value
    keys: Value
    values: Value
    sinks: Parameter | None
    result: Value
    g: Value
    settings: tuple[Attend]

    def _extent(self) -> Extent:
        return Extent(self.queries.width + self.keys.width + self.values.width + self.settings[0].heads.query)


class AddedLinearBack(LinearBack):
    """LinearBack + addend"""

    addend: Value | None = None


class Paired(Value):
    """Rows as pairs of 16-bit integers. Only `LinearBack` can read them."""

    x: Value


class ThroughFunction(Value):
    """g * function'(x). A soft cap is given by its number."""

    g: Value
    x: Value
    function: str | float


class Normalized(Value):
    """`Norm` of each `size` columns, with no weight."""

    x: Value
    epsilon: float
    centered: bool
    size: int


class Odds(Value):
    """Three columns: a row's largest logit, the sum of exp(logit - largest), and its target's logit."""

    logits: Value

    def _extent(self) -> Extent:
        return Extent(3)


class Errors(Value):
    """`CrossEntropyBack`: the softmax of the logits, less 1 at the target."""

    logits: Value
    odds: Value


def lowered(outputs: Sequence[Value], by_pairs: Collection[str]) -> list[Value]:
    """The first of the outputs must be that of the forward pass. `by_pairs` names the weights to use `Paired` with."""
    attended: dict[tuple[Value, Value], WholeAttend] = {}

    def lower(value: Value) -> Value:
        match value:
            case Attend(queries, Remember(keys, values) as memory):
                attended[queries, memory] = WholeAttend(queries, keys, values, value.sinks, (value,))
                return Columns(attended[queries, memory], 0, value.width)
            case AttendBack(queries, memory, g):
                return WholeAttendBack(**attended[queries, memory].fields(), result=attended[queries, memory], g=g)
            case LinearBack(g, weight, _, routes) if weight.name in by_pairs and (routes or len(weight.shape) == 2):
                return value.changed(g=Paired(g))
            case Columns(Columns(x, first, _), start, stop):
                return Columns(x, first + start, first + stop)
            case Multiply(g, Slope(x, function)):
                return ThroughFunction(g, x, function)
            case Multiply(g, CapSlope(x, cap)):
                return ThroughFunction(g, x, float(cap))
            case NormWeightGradient(vector, x, g, epsilon, centered, size):
                return VectorGradient(vector, g * Normalized(x, epsilon, centered, size))
        return value

    return _with_addends(rewritten(outputs, lower))


def _with_addends(outputs: Sequence[Value]) -> list[Value]:
    """A value that several products read gets their gradients in one buffer, one after the other."""
    order = ordered(outputs)
    readers = readers_of(order)
    new: dict[Value, Value] = {}
    for value in order:
        new[value] = value.with_inputs(new.__getitem__)
        if isinstance(value, Add) and isinstance(value.y, LinearBack) and len(readers[value.y]) == 1:
            new[value] = AddedLinearBack(**new[value.y].fields(), addend=new[value.x])
    return [new[output] for output in outputs]
