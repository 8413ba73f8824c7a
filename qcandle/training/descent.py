"""`Descent`: the loss of lessons, its gradients, and steps of AdamW down them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from qcandle.backends.interface import Reading
from qcandle.backends.learning import Learner, Update
from qcandle.errors import DivergenceError, InputError
from qcandle.kernels import compiler
from qcandle.progress import Progress
from qcandle.text.tokenizer import checked_ids
from qcandle.training.examples import Lesson, count_targets

_EPSILON = 1e-8


class AdamW(NamedTuple):
    """The settings that stay the same in every step."""

    betas: tuple[float, float]
    weight_decay: float
    max_gradient_norm: float


class Descent:
    """`Trainer` and `Run` both drive one. Its state is `learned` and `steps`."""

    def __init__(
        self, learner: Learner, adamw: AdamW, context_length: int, vocabulary_size: int, progress: Progress
    ) -> None:
        self.learned = learner.learned
        self.steps = 0
        self.context_length = context_length
        self._learner = learner
        self._adamw = adamw
        self._vocabulary_size = vocabulary_size
        self._progress = progress
        self._has_gradients = False  # left by `gradients`, or by a step that did not end

    def checked(self, lesson: Lesson) -> Lesson:
        """The other methods take only such lessons."""
        if len(lesson.ids) < 2:
            raise InputError("there is nothing to learn: it takes two tokens, one to read and one to predict")
        if lesson.length > self.context_length:
            raise InputError(f"it has {len(lesson.ids)} tokens, but the context holds {self.context_length}")
        return lesson._replace(ids=checked_ids(lesson.ids, self._vocabulary_size)).packed()

    def loss(self, lessons: Sequence[Lesson]) -> float:
        with compiler.reporting(self._progress):
            return self._learner.loss(self._readings(lessons)) / count_targets(lessons)

    def gradients(self, lessons: Sequence[Lesson]) -> tuple[float, dict[str, NDArray[Any]]]:
        count = count_targets(lessons)
        loss = self._summed_gradients(lessons) / count
        return loss, {name: tensor.gradient / count for name, tensor in self.learned.items()}

    def prepare_step(self, lessons: Sequence[Lesson], learning_rate: float) -> tuple[float, Update]:
        """The long half of a step, which changes no weight."""
        step = self.steps + 1
        count = count_targets(lessons)
        loss = self._summed_gradients(lessons) / count
        norm = self._learner.gradient_norm() / count
        if not (math.isfinite(loss) and math.isfinite(norm)):
            what = "gradient" if math.isfinite(loss) else "loss"
            raise DivergenceError(f"the {what} is not finite in step {step}; try a lower learning rate")
        adamw = self._adamw
        clipping = min(1.0, adamw.max_gradient_norm / (norm + 1e-6))  # as PyTorch clips
        return loss, Update(step, clipping / count, learning_rate, adamw.betas, _EPSILON, adamw.weight_decay)

    def take_step(self, update: Update) -> None:
        self._learner.update(update)
        self.steps = update.step
        self._has_gradients = False

    def _readings(self, lessons: Sequence[Lesson]) -> list[Reading]:
        return [lesson.reading(self.context_length) for lesson in lessons]

    def _summed_gradients(self, lessons: Sequence[Lesson]) -> float:
        """Leave the gradients of the summed loss with the learner, and return that sum."""
        if self._has_gradients:
            for tensor in self.learned.values():
                tensor.gradient[...] = 0
        self._has_gradients = True
        with compiler.reporting(self._progress):
            return self._learner.add_gradients(self._readings(lessons))
