"""The operations of a backward pass. In each, `g` is the gradient of the loss for the result of a forward operation.

They read a text whole, from its first position.
"""

from typing import Literal

from qcandle.graph.operations import Attend, Function, Route
from qcandle.graph.rope import Rope
from qcandle.graph.values import Extent, Parameter, Value


class _OfWholeText(Value):
    needs_all_rows = True


class Given(_OfWholeText):
    """Rows that come from outside the graph, which is then one part of a model."""

    columns: int

    def _extent(self) -> Extent:
        return Extent(self.columns)


class CrossEntropy(_OfWholeText):
    """-log softmax(logits)[target], as one column. It is 0 for a token that has no target."""

    logits: Value

    def _extent(self) -> Extent:
        return self.logits.extent._replace(width=1)


class CrossEntropyBack(_OfWholeText):
    logits: Value
    g: Value


class Ones(_OfWholeText):
    """The gradient of a sum for its terms."""

    like: Value


class LinearBack(_OfWholeText):
    """g * gain @ weight. A weight of three axes has a matrix for each expert of `routes`, or else for each head."""

    g: Value
    weight: Parameter
    gain: Parameter | None = None
    routes: Route | None = None

    def _extent(self) -> Extent:
        rows, columns = self.weight.shape[-2:]
        return self.g.extent._replace(width=self.g.width // rows * columns)


class NormBack(_OfWholeText):
    """For `Norm`, or for `HeadNorm` if `size` is less than the width."""

    x: Value
    g: Value
    weight: Parameter | None
    epsilon: float
    centered: bool
    size: int


class Slope(_OfWholeText):
    """The derivative of `Apply`."""

    x: Value
    function: Function


class CapSlope(_OfWholeText):
    """The derivative of `SoftCap`."""

    x: Value
    cap: float


class RowDots(_OfWholeText):
    """Each row of x dotted with that of y, as one column."""

    x: Value
    y: Value

    def _extent(self) -> Extent:
        assert self.x.extent == self.y.extent
        return self.x.extent._replace(width=1)


class ColumnsBack(_OfWholeText):
    """Zeros, with g from column `start` on."""

    g: Value
    start: int
    columns: int

    def _extent(self) -> Extent:
        return self.g.extent._replace(width=self.columns)


class JoinBack(_OfWholeText):
    """The columns from `start` to `stop` of each head."""

    g: Value
    heads: int
    start: int
    stop: int

    def _extent(self) -> Extent:
        return self.g.extent._replace(width=self.heads * (self.stop - self.start))


class RotateBack(_OfWholeText):
    g: Value
    rope: Rope
    head_size: int


class AttendBack(_OfWholeText):
    """Side by side, the gradients for the queries, the keys and the values, and each token's part of the sinks'."""

    queries: Value
    memory: Value
    g: Value
    forward: tuple[Attend]  # for its settings. In a tuple it is no input, so its result need not be kept.

    def _extent(self) -> Extent:
        heads = self.forward[0].heads
        memory = heads.key_value * (heads.size + heads.value_size)
        return self.g.extent._replace(width=self.queries.width + memory + heads.query)


class RouteBack(_OfWholeText):
    """For the logits. `g` is for the weights, in the form of `Shares`. A small change leaves the choice as it is."""

    logits: Value
    routes: Route
    g: Value


class ParameterGradient(_OfWholeText):
    """It has the shape of its `parameter`, and is summed over all tokens and texts."""

    parameter: Parameter
    has_rows = False


class MatrixGradient(ParameterGradient):
    """(g * gain).T @ x"""

    x: Value
    g: Value
    gain: Parameter | None


class VectorGradient(ParameterGradient):
    """The sum of the rows of g. Heads that share the vector are summed too."""

    g: Value


class NormWeightGradient(ParameterGradient):
    """The same, of g times the normalized x."""

    x: Value
    g: Value
    epsilon: float
    centered: bool
    size: int


class TableGradient(ParameterGradient):
    """Each row of g is added to the row of the table that its token picked."""

    g: Value
    by: Literal["ids", "positions", "types"]
