"""An importance matrix: for each column of each matrix, the sum of the squares of what it is multiplied with."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qcandle.calibration.parts import CutModel, Rows, Tap
from qcandle.calibration.walking import Walk
from qcandle.files.imatrix import Sums
from qcandle.progress import Progress
from qcandle.runtime.tensors import names_when_run
from qcandle.tensor.qtensor import QTensor


def sums_of_squares(
    model: CutModel, stored: Mapping[str, QTensor], windows: Sequence[Sequence[int]], folder: Path, progress: Progress
) -> dict[str, Sums]:
    """By the names of the `stored` tensors."""
    walk = Walk(model, windows, folder)
    by_name: dict[str, Sums] = {}
    by_tap: dict[Tap, Sums] = {}

    def add(tap: Tap, matrix: int, rows: Rows) -> None:
        if tap not in by_tap:
            by_tap[tap] = Sums(np.zeros((tap.matrices, rows.shape[1])), np.zeros(tap.matrices))
        by_tap[tap].squares[matrix] += np.einsum("ij,ij->j", rows, rows)
        by_tap[tap].counts[matrix] += len(rows)

    for part in model.parts:
        progress("read", part.index, len(model.parts))
        walk.observe(part, add)
        by_name |= {name: by_tap[tap] for name, tap in model.first_taps(part).items()}
    progress("read", len(model.parts), len(model.parts))
    return {name: by_name[own] for name in stored if (own := names_when_run(name)[0]) in by_name}
