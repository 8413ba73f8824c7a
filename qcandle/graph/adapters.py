"""The pass that adds low-rank updates. They are kept apart: rounding would lose most of a small one that was merged."""

from collections.abc import Mapping, Sequence
from functools import cache

from qcandle.graph.operations import Embed, Linear
from qcandle.graph.values import Parameter, Value, ordered, rewritten


def with_adapters(outputs: Sequence[Value], shapes: Mapping[str, tuple[int, ...]]) -> list[Value]:
    """Add `x @ a.T @ b.T` to each product with a matrix NAME for which `shapes` has NAME.lora_a and NAME.lora_b.

    For a table of tokens, `a` is a narrow table too. If the output is tied to that table, it is left as it is.
    """
    tables = {value.table.name for value in ordered(outputs) if isinstance(value, Embed)}

    @cache
    def factor(name: str, side: str) -> Parameter:
        return Parameter(f"{name}.lora_{side}", shapes[f"{name}.lora_{side}"])

    @cache
    def reduced(x: Value, name: str) -> Value:
        """The parts of one matrix share it."""
        return Linear(x, factor(name, "a"))

    def adapt(value: Value) -> Value:
        match value:
            case Embed(table, "ids") if f"{table.name}.lora_a" in shapes:
                return value + Linear(Embed(factor(table.name, "a")), factor(table.name, "b"))
            case Linear(x, weight) if f"{weight.name}.lora_a" in shapes and weight.name not in tables:
                return value + Linear(reduced(x, weight.name), factor(weight.name, "b").part(weight.rows))
        return value

    return rewritten(outputs, adapt)
