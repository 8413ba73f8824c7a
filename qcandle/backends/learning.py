"""The seam between training and the device that does it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from qcandle.backends.interface import Reading, Settings
from qcandle.graph.values import Value

if TYPE_CHECKING:
    from qcandle.tensor.qtensor import QTensor


class Learned(NamedTuple):
    """A tensor that is trained, as four contiguous arrays of its shape. The caller may read and write them in place."""

    values: NDArray[Any]
    gradient: NDArray[Any]
    mean: NDArray[Any]  # AdamW's running mean of the gradient,
    square: NDArray[Any]  # and of its square


class Update(NamedTuple):
    """The settings of one step of AdamW."""

    step: int  # counted from 1
    gradient_scale: float  # each gradient is multiplied by it first
    learning_rate: float
    betas: tuple[float, float]
    epsilon: float
    weight_decay: float


class Learner(Protocol):
    """A model whose loss is the cross entropy of its logits. A reading is a whole text, with targets and no cache."""

    learned: Mapping[str, Learned]

    def loss(self, readings: Sequence[Reading]) -> float:
        """The sum over all targets."""

    def add_gradients(self, readings: Sequence[Reading]) -> float:
        """Return that loss, and add its gradient to each tensor's."""

    def gradient_norm(self) -> float:
        """Of all the gradients, as one vector."""

    def update(self, update: Update) -> None:
        """Move the values, and leave the gradients at zero."""


class TrainingDevice(Protocol):
    def __call__(
        self, logits: Value, frozen: Mapping[str, QTensor], initial: Mapping[str, QTensor], settings: Settings
    ) -> Learner:
        """The tensors of `initial` are trained, from those values on. The frozen ones are used where they are."""
