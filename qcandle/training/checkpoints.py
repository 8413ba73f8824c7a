"""A run's state in a safetensors file.

Its notes give the `format`, its `version`, the `settings` that the run depends on, and a `checksum` of all else. Each
parameter has three tensors: `values.NAME`, and AdamW's `mean.NAME` and `square.NAME`. The `history` is JSON, in a
tensor of bytes, since a long run's would outgrow the 100 MB that notes may take.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from qcandle.backends.learning import Learned
from qcandle.errors import FormatError, InputError, QcandleError, access_error
from qcandle.files.safetensors_writer import save_safetensors
from qcandle.runtime.saving import checksum
from qcandle.tensor.qtensor import from_array

_FORMAT = "qcandle training checkpoint"
_VERSION = 1
_KEPT = "values", "mean", "square"
_REMEDY = "remove it to begin again"
_ADJUSTABLE = "--learning-rate", "--max-gradient-norm", "schedule"  # which holds the rate too


def _arrays(learned: Mapping[str, Learned]) -> dict[str, NDArray[Any]]:
    return {f"{part}.{name}": getattr(tensor, part) for name, tensor in learned.items() for part in _KEPT}


class Checkpoint:
    def __init__(self, path: Path, settings: Mapping[str, Any], *, may_adjust: bool = False) -> None:
        """`settings` are JSON. Only a run with the same ones may go on from the file."""
        self.path = path
        self._may_adjust = may_adjust
        self._settings = json.loads(json.dumps(settings))

    def save(self, learned: Mapping[str, Learned], history: list[Any]) -> None:
        arrays = _arrays(learned) | {"history": np.frombuffer(json.dumps(history).encode(), np.int8)}
        notes = {"format": _FORMAT, "version": str(_VERSION), "settings": json.dumps(self._settings)}
        notes["checksum"] = checksum(notes, {name: array.view for name, array in arrays.items()})
        save_safetensors(self.path, {name: from_array(array) for name, array in arrays.items()}, notes)

    def restore(self, learned: Mapping[str, Learned]) -> list[Any]:
        """Fill the arrays, and return the history."""
        try:
            self.path.open("rb").close()  # the library's errors do not give the cause
            with safe_open(self.path, "numpy") as file:
                notes = self._checked_notes(file)
                self._check_settings(json.loads(notes["settings"]))
                for name, array in _arrays(learned).items():
                    array[...] = file.get_tensor(name)
                return list(json.loads(file.get_tensor("history").tobytes()))
        except QcandleError:
            raise
        except OSError as error:
            raise access_error("read", self.path, error) from None
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise FormatError(f"{self.path} is damaged, or is not a checkpoint ({error}); {_REMEDY}") from None

    def _checked_notes(self, file: Any) -> dict[str, str]:
        notes = dict(file.metadata() or {})
        if notes.get("format") != _FORMAT:
            raise FormatError(f"{self.path} is not a checkpoint; move it, or choose another output")
        if (version := json.loads(notes["version"])) != _VERSION:
            raise FormatError(f"{self.path} is of format version {version}, and this qcandle reads {_VERSION}")
        tensors = {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        if notes.pop("checksum") != checksum(notes, tensors):
            raise FormatError(f"{self.path} is damaged: its checksum is wrong; {_REMEDY}")
        return notes

    def _check_settings(self, theirs: Mapping[str, Any]) -> None:
        changed = [name for name in {**self._settings, **theirs} if theirs.get(name) != self._settings.get(name)]
        if fixed := [name for name in changed if name not in _ADJUSTABLE]:
            raise InputError(f"{self.path} is from a run with another {fixed[0]}; use the same, or {_REMEDY}")
        if changed and not self._may_adjust:
            raise InputError(f"{self.path} is from a run with another {changed[0]}; add --resume, or {_REMEDY}")
