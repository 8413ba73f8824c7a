"""Texts on their way through a model. All of them pass one part before any goes on, so one part is in memory."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Self

import numpy as np

from qcandle.backends.interface import Program
from qcandle.calibration.parts import CutModel, Part, Rows, Tap, run
from qcandle.calibration.spill import Spill, Spilled
from qcandle.errors import FormatError

Observer = Callable[[Tap, int, Rows], None]  # of some rows that the matrix of that number is multiplied with


def _by_matrix(tap: Tap, x: Rows, experts: Rows | None) -> Iterator[tuple[int, Rows]]:
    if experts is None:
        yield from enumerate(x.reshape(len(x), tap.matrices, -1).swapaxes(0, 1))
    else:
        yield from ((int(expert), x[experts[:, 0] == expert]) for expert in np.unique(experts))


class Walk:
    def __init__(self, model: CutModel, texts: Sequence[Sequence[int]], folder: Path) -> None:
        self._model = model
        self._texts = texts
        self._folder = folder
        self._states: dict[int, list[Spilled]] = {}  # for each text, by the part that gave them

    def fork(self) -> Self:
        return copy(self)

    def outputs(self, part: Part, program: Program) -> Iterator[list[list[Rows]]]:
        """For each text, those of each step."""
        for index, ids in enumerate(self._texts):
            given = [self._states[need][index]() for need in part.needs]
            yield list(run(program, ids, given, is_causal=self._model.config.causal))

    def advance(self, part: Part, program: Program, spill: Spill, seen: Callable[[list[Rows]], object] = len) -> None:
        """The part's output is the program's first, if a later part needs it."""
        needed = self._model.needed_after(part)
        states = []
        for steps in self.outputs(part, program):
            for outputs in steps:
                seen(outputs)
            if part.index in needed:
                rows = np.concatenate([outputs[0] for outputs in steps])
                if not np.isfinite(rows).all():
                    raise FormatError(f"the model gives NaN or infinity on this text, after {part.index} layers")
                states.append(spill.put(rows))
        self._states = {index: kept for index, kept in (self._states | {part.index: states}).items() if index in needed}

    def observe(self, part: Part, observer: Observer) -> None:
        """Advance, and show the inputs of the part's matrices."""
        taps = list(dict.fromkeys(self._model.first_taps(part).values()))
        has_output = part.index in self._model.needed_after(part)
        if not (taps or has_output):
            return
        program = part.tapped(taps, has_output=has_output)

        def seen(outputs: list[Rows]) -> None:
            numbers = iter(outputs[has_output + len(taps) :])
            for tap, x in zip(taps, outputs[has_output:], strict=False):
                for matrix, rows in _by_matrix(tap, x, next(numbers) if tap.routes else None):
                    observer(tap, matrix, rows)

        self.advance(part, program, Spill(self._folder), seen)
        part.release()
