"""What predicts a model's tokens at less cost than the model."""

from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

_FEW = 9  # steps of more tokens all use the same kernels


def rehearsed_steps(max_length: int) -> list[tuple[int, int]]:
    """The tokens and the outputs of steps that between them use every kernel."""
    sizes = range(1, min(_FEW, max_length) + 1)
    return [(1, 0), *((size, outputs) for size in sizes for outputs in {1, size})]


class Drafter(Protocol):
    """It belongs to one context, and follows that context's text by comparing it with what it last saw."""

    def logits(self, text: list[int], most: int) -> NDArray[np.float32] | None:
        """Of the token after the text, or None if it cannot go on for `most` guesses from there."""

    def logits_after(self, guess: int) -> NDArray[np.float32]:
        """Of the next token, if the last logits gave this one."""

    def rehearse(self) -> None:
        """Compile all that it may need."""

    def copy(self) -> Self: ...


class Observer(Drafter, Protocol):
    """A drafter that needs the model's final states."""

    def observe(self, text: list[int], states: NDArray[np.float32]) -> None:
        """They are those of the text's last tokens, which may be guesses."""
