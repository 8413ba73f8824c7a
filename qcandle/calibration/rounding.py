"""Quantizing a matrix with what is known of its inputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from itertools import islice
from pathlib import Path

import numpy as np

from qcandle.calibration.parts import CutModel, Part, Rows, Tap
from qcandle.calibration.spill import Spill, Spilled
from qcandle.calibration.walking import Walk
from qcandle.quant.format import GgmlDType, Quantized
from qcandle.tensor.feedback import Feedback
from qcandle.tensor.qtensor import QTensor
from qcandle.tensor.quantize import quantize

_MOST_TRUST = 0.8  # in a text's correlations. More helps only on texts very like it.
_RIDGE = 0.05  # of the mean square, so that no direction is given up
_RIDGE_OF_TABLE = 0.2  # a table that is also looked up needs every direction
_PANEL = 256  # columns of the moments, for one thread
_CHUNKS_AT_ONCE = 4
_SAMPLE_ROWS = 64
_SAMPLE_MATRICES = 4


def _moments(chunks: Sequence[Spilled], columns: int, pool: Executor) -> tuple[Rows, int]:
    """The sum of x.T @ x, and the number of rows in it."""
    moments = np.zeros((columns, columns), np.float32)
    count = 0
    unread = iter(chunks)
    while some := [load() for load in islice(unread, _CHUNKS_AT_ONCE)]:
        x = np.concatenate(some)
        count += len(x)

        def add(start: int) -> None:
            moments[start : start + _PANEL, start:] += x[:, start : start + _PANEL].T @ x[:, start:]

        list(pool.map(add, range(0, columns, _PANEL)))
    for start in range(0, columns, _PANEL):
        moments[start + _PANEL :, start : start + _PANEL] = moments[start : start + _PANEL, start + _PANEL :].T
    return moments, count


def _steadied(moments: Rows, count: int, ridge: float) -> Rows:
    """A text has correlations that others lack, and the more so the fewer rows it gives."""
    diagonal = np.diagonal(moments).copy()
    moments *= min(_MOST_TRUST, count / (count + len(moments)))
    np.fill_diagonal(moments, diagonal + (ridge * diagonal.mean() or 1))  # an expert that never ran has nothing
    return moments


def _evenly(count: int, most: int) -> list[int]:
    return sorted({int(index) for index in np.linspace(0, count - 1, most)})


def _matrices(tensor: QTensor) -> list[QTensor]:
    present = tensor._present()
    stack = QTensor(present.data, present.dtype, (int(np.prod(present.shape[:-2])), *present.shape[-2:]))
    return [stack[index] for index in range(len(stack))]


class Rounding:
    """For the tensors of one tap, or with no inputs for a table."""

    def __init__(self, inputs: dict[int, list[Spilled]] | None, is_table: bool, pool: Executor, threads: int) -> None:
        self._inputs = inputs
        self._ridge = _RIDGE_OF_TABLE if is_table else _RIDGE
        self._pool = pool
        self._threads = threads
        self._last: dict[int, Feedback] = {}

    def _feedback(self, matrix: int, columns: int) -> Feedback | None:
        if self._inputs is None:
            return None
        if matrix not in self._last:
            self._last.clear()
            moments = _steadied(*_moments(self._inputs.get(matrix, []), columns, self._pool), self._ridge)
            self._last[matrix] = Feedback.from_moments(moments)
        return self._last[matrix]

    def _rounded(self, matrix: QTensor, index: int, dtype: GgmlDType) -> QTensor:
        feedback = self._feedback(index, matrix.shape[1]) if isinstance(dtype, Quantized) else None
        if feedback is None:
            return quantize(matrix, dtype, threads=self._threads)
        return feedback.quantize(matrix, dtype, self._pool, self._threads)

    def quantized(self, tensor: QTensor, dtype: GgmlDType) -> QTensor:
        rounded = [self._rounded(matrix, index, dtype).data for index, matrix in enumerate(_matrices(tensor))]
        return QTensor(np.concatenate(rounded), dtype, tensor.shape)

    def unseen(self, tensor: QTensor) -> int:
        return int(np.prod(tensor.shape[:-2])) - len(self._inputs or ())

    def errors(self, tensor: QTensor, dtypes: Sequence[GgmlDType]) -> dict[GgmlDType, float]:
        """The squared error that each type gives the results, for a sample of the rows."""
        matrices = _matrices(tensor)
        busiest = sorted(range(len(matrices)), key=lambda index: -len((self._inputs or {}).get(index, ())))
        found = dict.fromkeys(dtypes, 0.0)
        for index in busiest[:_SAMPLE_MATRICES]:
            sample = matrices[index][_evenly(len(matrices[index]), _SAMPLE_ROWS)]
            feedback = self._feedback(index, sample.shape[1])
            for dtype in dtypes:
                errors = self._rounded(sample, index, dtype).dequantize(threads=1) - sample.dequantize(threads=1)
                found[dtype] += feedback.squared_error(errors) if feedback else float(np.square(errors).sum())
        return found


def each_rounding(
    model: CutModel, part: Part, walk: Walk, folder: Path, pool: Executor
) -> Iterator[tuple[str, Rounding]]:
    """Advance through the part, and give a rounding for each of its matrices. Their inputs wait on disk."""
    spill = Spill(folder)
    inputs: dict[Tap, dict[int, list[Spilled]]] = defaultdict(lambda: defaultdict(list))
    walk.observe(part, lambda tap, matrix, rows: inputs[tap][matrix].append(spill.put(rows)))
    tables = {name for other in model.parts for name in other.tables}
    taps = model.first_taps(part)
    for tap in dict.fromkeys(taps.values()):
        names = [name for name in taps if taps[name] == tap]
        rounding = Rounding(inputs[tap], not tables.isdisjoint(names), pool, model.threads)
        yield from ((name, rounding) for name in names)
