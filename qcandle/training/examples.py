"""An example as token ids, and which of them the model should learn to predict."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from qcandle.backends.interface import Reading
from qcandle.text.messages import Message

Example: TypeAlias = str | Iterable[int] | Iterable[Message]
_NO_TARGET = -1


class Lesson(NamedTuple):
    """One text. An example is usually one of these."""

    ids: Sequence[int]
    is_target: Sequence[int]  # true or false for each id. The first is none, since nothing comes before it.

    @classmethod
    def answering(cls, prompt: Sequence[int], answer: Sequence[int]) -> "Lesson":
        return cls([*prompt, *answer], [False] * len(prompt) + [True] * len(answer))

    @classmethod
    def whole(cls, ids: Sequence[int]) -> "Lesson":
        return cls.answering(ids[:1], ids[1:])

    def packed(self) -> "Lesson":
        """In 5 bytes a token, where lists take 48."""
        return Lesson(array("i", self.ids), bytes(self.is_target))

    @property
    def length(self) -> int:
        """The tokens that are read. The last is only predicted."""
        return len(self.ids) - 1

    def reading(self, capacity: int) -> Reading:
        following = zip(self.ids[1:], self.is_target[1:], strict=True)
        targets = [token if is_target else _NO_TARGET for token, is_target in following]
        return Reading(None, 0, self.ids[:-1], self.length, capacity, targets=targets)


def count_targets(lessons: Iterable[Lesson]) -> int:
    return sum(sum(lesson.is_target) for lesson in lessons)
