"""An adapter in training: the update of a matrix is `alpha / rank * b @ a`."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from qcandle.files.adapters import TOKENS
from qcandle.graph.adapters import with_adapters
from qcandle.graph.operations import Linear
from qcandle.graph.values import Value, rewritten


def factor_shapes(matrices: Mapping[str, tuple[int, ...]], rank: int) -> dict[str, tuple[int, ...]]:
    """As llama.cpp stores them. For the table of tokens, `a` is a narrow table."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (rows, columns) in matrices.items():
        shapes[f"{name}.lora_a"] = (rows, rank) if name == TOKENS else (rank, columns)
        shapes[f"{name}.lora_b"] = (columns, rank) if name == TOKENS else (rows, rank)
    return shapes


def adapted(logits: Value, shapes: Mapping[str, tuple[int, ...]], scale: float) -> Value:
    """Loading an adapter folds its scale into `b`. Here `b` changes, so the narrow rows before it are scaled."""

    @cache
    def scaled(narrow: Value) -> Value:
        """The parts of one matrix share it."""
        return narrow * scale

    def apply_scale(value: Value) -> Value:
        if isinstance(value, Linear) and value.weight.name.endswith(".lora_b") and scale != 1:
            return value.changed(x=scaled(value.x))
        return value

    return rewritten(with_adapters([logits], shapes), apply_scale)[0]


def adapter_metadata(architecture: str, alpha: float) -> dict[str, Any]:
    return {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
    }
