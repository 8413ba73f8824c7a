"""A file's tensors as parameters, and the layers that they make. Kernels check nothing, so shapes are checked here."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import FormatError
from qcandle.graph.operations import ExpertLinear, HeadNorm, Linear, Norm, Route
from qcandle.graph.values import Parameter, RowChoice, Value
from qcandle.models.config import Config

if TYPE_CHECKING:
    from qcandle.tensor.qtensor import QTensor


class Weights:
    """The tensors whose names begin with `prefix`. Names given to its methods leave that out."""

    def __init__(
        self, config: Config, tensors: Mapping[str, QTensor], taken: dict[str, Parameter], prefix: str = ""
    ) -> None:
        """Each tensor that the model asks for is noted in `taken`."""
        self._config = config
        self._tensors = tensors
        self._taken = taken
        self._prefix = prefix

    def within(self, name: str) -> Weights:
        return Weights(self._config, self._tensors, self._taken, f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        name = self._prefix + name
        if name not in self._tensors:
            raise FormatError(f"the file has no tensor {name!r}")
        if not all(self._tensors[name].shape):
            raise FormatError(f"tensor {name!r} is empty")
        return self._tensors[name].shape

    def parameter(self, name: str, *shape: int) -> Parameter:
        found = self.shape(name)
        name = self._prefix + name
        if found != shape:
            raise FormatError(f"tensor {name!r} has the shape {found}, but the model needs {shape}")
        return self._taken.setdefault(name, Parameter(name, shape))

    def optional(self, name: str, *shape: int) -> Parameter | None:
        return self.parameter(name, *shape) if name in self else None

    def skip(self, name: str) -> None:
        """Accept a layer's tensors, which the file may have although the model does not use them."""
        for part in ("weight", "scale", "input_scale"):
            if f"{name}.{part}" in self:
                self.parameter(f"{name}.{part}", *self.shape(f"{name}.{part}"))

    def constants(self, name: str, count: int) -> NDArray[np.float64]:
        """Of a tensor that holds settings, which nothing learns."""
        return self._tensors[self.parameter(name, count).name].dequantize(threads=1).astype(np.float64)

    def _gain(self, name: str, matrices: int) -> Parameter | None:
        """An `input_scale` beside it is for hardware that rounds the activations to four bits, as nothing here does."""
        self.optional(f"{name}.input_scale", matrices)
        return self.optional(f"{name}.scale", matrices)

    def linear(self, name: str, x: Value, rows: int) -> Value:
        return self.parts(name, x, rows, None)[0]

    def stacked(self, name: str, x: Value, *heights: int) -> list[Value]:
        """The products with several matrices that the file keeps one above the other."""
        parts = [slice(end - height, end) for end, height in zip(accumulate(heights), heights, strict=True)]
        return self.parts(name, x, sum(heights), *parts)

    def parts(self, name: str, x: Value, rows: int, *choices: RowChoice | None) -> list[Value]:
        weight = self.parameter(f"{name}.weight", rows, x.width)
        bias = self.optional(f"{name}.bias", rows)
        gain = self._gain(name, 1)
        return [Linear(x, weight.part(chosen), bias and bias.part(chosen), gain) for chosen in choices]

    def interleaved(self, name: str, x: Value, repeats: int, *heights: int) -> list[Value]:
        """As `stacked`, for a matrix that has so many rows of each in turn, again and again."""
        return self.parts(name, x, repeats * sum(heights), *self.interleaved_rows(name, repeats, *heights))

    def interleaved_rows(self, name: str, repeats: int, *heights: int) -> list[NDArray[np.int64]]:
        self.parameter(f"{name}.weight", repeats * sum(heights), self.shape(f"{name}.weight")[-1])  # before allocating
        rows = np.arange(repeats * sum(heights)).reshape(repeats, -1)
        return [part.ravel() for part in np.split(rows, list(accumulate(heights[:-1])), axis=1)]

    def expert_linear(self, name: str, x: Value, routes: Route, rows: int) -> Value:
        weight = self.parameter(f"{name}.weight", routes.width, rows, x.width)
        bias = self.optional(f"{name}.bias", routes.width, rows)
        return ExpertLinear(x, routes, weight, self._gain(name, routes.width), bias)

    def norm(self, name: str, x: Value) -> Value:
        weight = self.parameter(f"{name}.weight", x.width)
        bias = self.optional(f"{name}.bias", x.width)
        return Norm(x, weight, bias, self._config.norm_epsilon, centered=self._config.layer_norm)

    def head_norm(self, name: str, x: Value, size: int) -> Value:
        return HeadNorm(x, self.parameter(f"{name}.weight", size), self._config.norm_epsilon, size)
