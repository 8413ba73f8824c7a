"""The pass that drops the rows which nobody asked for. Most of a prompt is read only to fill the cache."""

from collections.abc import Sequence
from functools import cache

from qcandle.graph.values import Extent, Value, ordered


class Wanted(Value):
    """The rows of the tokens whose results were asked for."""

    x: Value

    def _extent(self) -> Extent:
        assert self.x.extent.rows_per_token == 1
        return self.x.extent._replace(wanted_only=True)


def only_wanted_rows(outputs: Sequence[Value]) -> list[Value]:
    """Once nothing more is added to the cache, usually part-way through the last layer, keep only the wanted rows."""
    order = ordered(outputs)
    whole = set(ordered([value for value in order if value.needs_all_rows]))
    narrowed: dict[Value, Value] = {}

    @cache
    def wanted(value: Value) -> Value:
        if value not in whole:
            return narrowed[value]
        return Wanted(value) if value.has_rows else value

    for value in order:
        if value not in whole:
            narrowed[value] = value.with_inputs(wanted)
    return [wanted(output) for output in outputs]
