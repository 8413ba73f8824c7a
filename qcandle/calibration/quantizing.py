"""A file's tensors, with their types chosen and their weights rounded by a text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from qcandle.calibration.allocation import Choice, allocate, candidates
from qcandle.calibration.effects import Costs, measure_costs
from qcandle.calibration.parts import CutModel
from qcandle.calibration.rounding import each_rounding
from qcandle.calibration.spill import Spill, Spilled
from qcandle.calibration.walking import Walk
from qcandle.convert.recipes import is_weight_matrix
from qcandle.errors import InputError
from qcandle.files.gguf_reader import DEFAULT_ALIGNMENT
from qcandle.files.model_file import ModelFile
from qcandle.integers import round_up
from qcandle.progress import Progress
from qcandle.quant.format import GgmlDType, Quantized
from qcandle.runtime.tensors import names_when_run
from qcandle.tensor.qtensor import Deferred, QTensor, row_bytes

Types = dict[str, GgmlDType]


class TooSmall(InputError):
    def __init__(self, missing: int) -> None:
        self.missing = missing  # bytes


class Calibration:
    """Working data waits in `folder`."""

    def __init__(
        self, file: ModelFile, model: CutModel, windows: Sequence[Sequence[int]], folder: Path, progress: Progress
    ) -> None:
        self._file = file
        self._model = model
        self._windows = windows
        self._folder = folder
        self._progress = progress
        self.unseen: dict[str, int] = {}  # for each tensor that has been rounded, the experts that got no token
        self._alignment = int(file.metadata.get("general.alignment", DEFAULT_ALIGNMENT))

    def _bytes(self, name: str, dtype: GgmlDType) -> int:
        *rows, columns = self._file.tensors[name].shape
        return round_up(prod(rows) * row_bytes(dtype, columns), self._alignment)

    def _candidates(self, name: str, bits: float) -> list[GgmlDType]:
        """A quantized tensor gains nothing from more bits, and loses nothing by keeping its type."""
        tensor = self._file.tensors[name]
        found = candidates(tensor.shape[-1], bits)
        if not isinstance(own := tensor.dtype, Quantized):
            return found
        return [*(dtype for dtype in found if dtype.bits_per_weight < own.bits_per_weight), own]

    def _choices(self, budget: int, pinned: Types) -> tuple[dict[str, list[GgmlDType]], int, float]:
        """The free tensors' candidates, their budget, and the bits that it gives each weight."""
        tensors = self._file.tensors
        used = {name for part in self._model.parts for name in (*part.tables, *part.taps)}
        free = [name for name, tensor in tensors.items() if is_weight_matrix(name, tensor) and name not in pinned]
        budget -= sum(self._bytes(name, pinned.get(name, tensors[name].dtype)) for name in tensors.keys() - set(free))
        bits = 8 * budget / max(1, sum(prod(tensors[name].shape) for name in free))
        choices = {name: self._candidates(name, bits) for name in free}
        for name in [name for name in free if used.isdisjoint(names_when_run(name))]:  # such as a layer that drafts
            choices[name] = [min(choices[name], key=lambda dtype: abs(dtype.bits_per_weight - bits))]
        if (least := sum(self._bytes(name, own[0]) for name, own in choices.items())) > budget:
            choices = {name: self._candidates(name, 0) for name in free}
            least = sum(self._bytes(name, own[0]) for name, own in choices.items())
        if least > budget:
            raise TooSmall(least - budget)
        return choices, budget, bits

    def choose_types(self, budget: int, pinned: Types) -> Types:
        """So that all the file's tensors have at most so many bytes."""
        if not self._model.predicts:
            raise InputError("types are chosen by their effect on predictions, and this model makes none: use --type")
        choices, budget, bits = self._choices(budget, pinned)
        measured = {
            own: [dtype for dtype in dtypes if dtype != self._file.tensors[name].dtype]
            for name, dtypes in choices.items()
            for own in names_when_run(name)
            if dtypes[1:]
        }
        with ThreadPoolExecutor(self._model.threads) as pool:
            costs: Costs = measure_costs(self._model, self._windows, measured, bits, self._folder, pool, self._progress)
        priced = {
            name: {
                dtype: Choice(self._bytes(name, dtype), sum(costs[own][dtype] for own in names_when_run(name)))
                for dtype in dtypes
            }
            for name, dtypes in choices.items()
        }
        return pinned | allocate(priced, budget)

    def rounded(self, types: Types) -> dict[str, QTensor]:
        """The matrices that the text reaches, in those types. They wait on disk."""
        model = self._model
        stored = {
            own: name for name in types for own in names_when_run(name) if types[name] != self._file.tensors[name].dtype
        }
        walk = Walk(model, self._windows, self._folder)
        spill = Spill(self._folder)
        pieces: dict[str, dict[str, Spilled]] = defaultdict(dict)
        with ThreadPoolExecutor(model.threads) as pool:
            for part in model.parts:
                self._progress("round", part.index, len(model.parts))
                for own, rounding in each_rounding(model, part, walk, self._folder, pool):
                    if name := stored.get(own):
                        pieces[name][own] = spill.put(rounding.quantized(model.tensors[own], types[name]).data)
                        self.unseen[name] = rounding.unseen(model.tensors[own])
                part.release()
        self._progress("round", len(model.parts), len(model.parts))
        shapes = {name: self._file.tensors[name].shape for name in pieces}
        return {
            name: Deferred(types[name], shapes[name], partial(_joined, name, own, types[name], shapes[name]))
            for name, own in pieces.items()
        }


def _joined(name: str, pieces: Mapping[str, Spilled], dtype: GgmlDType, shape: tuple[int, ...]) -> QTensor:
    """A tensor that runs as two has each expert's rows of the first, and then those of the second."""
    by_matrix = [pieces[own]().reshape(prod(shape[:-2]), -1) for own in names_when_run(name)]
    return QTensor(np.hstack(by_matrix), dtype, shape)
