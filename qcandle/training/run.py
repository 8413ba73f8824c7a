"""`Run`: all the steps over a data set, with validation and checkpoints."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, NotRequired, TypedDict

from qcandle.errors import DivergenceError
from qcandle.training.checkpoints import Checkpoint
from qcandle.training.descent import Descent
from qcandle.training.examples import Lesson
from qcandle.training.schedule import Schedule

_SECONDS_BETWEEN_CHECKPOINTS = 60


class Record(TypedDict):
    """Of one step. That of step 0 is of the model before any, and has at most a `validation_loss`."""

    step: int
    epoch: NotRequired[int]
    loss: NotRequired[float]  # of its batch, before the update
    learning_rate: NotRequired[float]
    tokens: NotRequired[int]
    seconds: NotRequired[float]
    validation_loss: NotRequired[float]  # after the update


class Intervals(NamedTuple):
    """In steps. They change no weight."""

    validation: int
    checkpoint: int | None  # or else by the clock


class Run:
    """Making one takes up the checkpoint, if there is one."""

    def __init__(
        self,
        descent: Descent,
        examples: Sequence[Sequence[Lesson]],
        held_out: Sequence[Sequence[Lesson]],
        schedule: Schedule,
        checkpoint: Checkpoint,
        intervals: Intervals,
    ) -> None:
        self.descent = descent
        self._examples = examples
        self.held_out = held_out
        self.schedule = schedule
        self.checkpoint = checkpoint
        self._intervals = intervals
        self.history: list[Record] = [{"step": 0}]
        if checkpoint.path.exists():
            self.history = checkpoint.restore(descent.learned)
            descent.steps = self.step
        self.saved_step = self.step
        self._saved_at = time.monotonic()
        self._is_between_steps = True

    @property
    def step(self) -> int:
        """The last that was taken."""
        return self.history[-1]["step"]

    @property
    def is_at_milestone(self) -> bool:
        return self.step % self._intervals.validation == 0 or self.step == self.schedule.steps

    def records(self) -> Iterator[Record]:
        """Train, and give each record as it becomes whole, beginning with the last of the `history`."""
        while True:
            record = self.history[-1]
            if self.held_out and self.is_at_milestone and "validation_loss" not in record:
                record["validation_loss"] = self._finite_loss(list(chain.from_iterable(self.held_out)))
            elif self.step and self.is_at_milestone:  # the weights may be about to be sampled, or saved
                self._finite_loss(self._batch(self.step))
            yield record
            if self.step == self.schedule.steps:
                break
            self._train(self.step + 1)

    def save_if_sound(self) -> None:
        """At a sudden stop, which may come in the middle of an update, or just after one that diverged."""
        if self._is_between_steps and self.step > self.saved_step:
            one_text = self._batch(self.step)[:1]  # someone is waiting
            if math.isfinite(self.descent.loss(one_text)):
                self._save()

    def _save(self) -> None:
        if self.step > self.saved_step:
            self.checkpoint.save(self.descent.learned, self.history)
            self.saved_step = self.step
            self._saved_at = time.monotonic()

    def _batch(self, step: int) -> list[Lesson]:
        return [lesson for index in self.schedule.batch(step) for lesson in self._examples[index]]

    def _finite_loss(self, lessons: Sequence[Lesson]) -> float:
        loss = self.descent.loss(lessons)
        if not math.isfinite(loss):
            raise DivergenceError(f"the loss is not finite after step {self.step}; try a lower learning rate")
        return loss

    def _is_checkpoint_due(self) -> bool:
        if self._intervals.checkpoint is None:
            return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        return self.step % self._intervals.checkpoint == 0

    def _train(self, step: int) -> None:
        lessons = self._batch(step)
        start = time.perf_counter()
        loss, update = self.descent.prepare_step(lessons, self.schedule.learning_rate(step))
        seconds = time.perf_counter() - start

        if self._is_checkpoint_due():  # here, where the weights have just given a finite loss
            self._save()

        self._is_between_steps = False
        start = time.perf_counter()
        self.descent.take_step(update)
        seconds += time.perf_counter() - start
        record = Record(
            step=step,
            epoch=self.schedule.epoch(step),
            loss=loss,
            learning_rate=update.learning_rate,
            tokens=sum(lesson.length for lesson in lessons),
            seconds=round(seconds, 6),
        )
        self.history.append(record)
        self._is_between_steps = True
