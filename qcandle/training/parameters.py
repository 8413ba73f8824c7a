"""`Parameters`: the tensors in training, by name."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcandle.backends.learning import Learned
from qcandle.errors import InputError


class Parameters(MutableMapping[str, NDArray[Any]]):
    """Reading gives the device's own array, which each step changes. Assigning copies into that array."""

    def __init__(self, learned: Mapping[str, Learned]) -> None:
        self._learned = learned

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._learned[name].values

    def __setitem__(self, name: str, given: ArrayLike) -> None:
        if name not in self._learned:
            raise InputError(f"{name!r} is not among the parameters")
        values = self._learned[name].values
        try:
            array = np.asarray(given).astype(values.dtype, casting="same_kind", copy=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name!r} must be an array of real numbers: {error}") from None
        if array.shape != values.shape:
            raise InputError(f"{name!r} has the shape {values.shape}, not {array.shape}")
        values[...] = array

    def __delitem__(self, name: str) -> None:
        raise InputError("a parameter cannot be removed; choose them with targets=")

    def __iter__(self) -> Iterator[str]:
        return iter(self._learned)

    def __len__(self) -> int:
        return len(self._learned)
