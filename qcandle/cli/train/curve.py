"""The loss curve, in characters that any terminal has."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from qcandle.training.run import Record

_COLUMNS = 60
_ROWS = 10
_MARGIN = 8


def _by_column(losses: Mapping[int, float], steps: int) -> dict[int, float]:
    """The mean of the steps that share a column."""
    columns = defaultdict(list)
    for step, loss in losses.items():
        columns[step * (_COLUMNS - 1) // steps].append(loss)
    return {column: fmean(values) for column, values in columns.items()}


def loss_curve(history: Sequence[Record]) -> str:
    steps = history[-1]["step"]
    training = _by_column({record["step"]: record["loss"] for record in history if "loss" in record}, steps)
    validated = {record["step"]: record["validation_loss"] for record in history if "validation_loss" in record}
    validation = _by_column(validated, steps)
    high = max(*training.values(), *validation.values(), 0.0)
    low = min(*training.values(), *validation.values(), high)

    rows = [[" "] * _COLUMNS for _ in range(_ROWS)]
    for mark, points in (("*", training), ("o", validation)):
        for column, loss in points.items():
            depth = (high - loss) / (high - low) if high > low else 0
            rows[round(depth * (_ROWS - 1))][column] = mark

    labels = [f"{high:.3f}", *[""] * (_ROWS - 2), f"{low:.3f}"]
    lines = [f"{label:>{_MARGIN - 1}} |{''.join(row)}".rstrip() for label, row in zip(labels, rows, strict=True)]
    legend = "* training loss   o validation loss" if validation else "* training loss"
    lines.append(" " * _MARGIN + "+" + "-" * _COLUMNS)
    lines.append(" " * _MARGIN + f" {legend}".ljust(_COLUMNS - 15) + f"step {steps}".rjust(16))
    return "\n".join(lines) + "\n"
