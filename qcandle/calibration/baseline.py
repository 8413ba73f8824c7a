"""A model's predictions for a text, kept so that several others can be compared with it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from qcandle.calibration.parts import CutModel, Rows, run
from qcandle.calibration.spill import Spill
from qcandle.files import model_file
from qcandle.generation.perplexity import scored_rows
from qcandle.model import Model
from qcandle.progress import Progress


class Baseline:
    """Only its head stays in memory. It keeps the final states on disk, since logits would take 40 times as much."""

    def __init__(
        self, model: Model, path: Path, windows: Sequence[list[int]], folder: Path, progress: Progress
    ) -> None:
        spill = Spill(folder)
        self._states = [spill.put(rows) for rows in scored_rows(model.context, windows, "embeddings", progress)]
        head = CutModel(model_file.open(path), model._open_runner().threads).parts[-1]
        self._head = head.program([head.output])

    def logits(self) -> Iterator[Rows]:
        for load in self._states:
            states = load()
            for (logits,) in run(self._head, [0] * len(states), [states], is_causal=True):
                yield logits
