"""`Stream`: an answer's text, made as it is asked for."""

from collections.abc import Generator
from contextlib import suppress
from typing import Self

from qcandle.generation.answer import Answer, Completion
from qcandle.generation.sampling import Sampler
from qcandle.models.context import Context, feed_together
from qcandle.progress import Progress


class Stream:
    """An iterator of strings that join to the whole text."""

    def __init__(self, context: Context, answer: Answer, sampler: Sampler, progress: Progress) -> None:
        self._answer, self._is_closed = answer, False
        self._pieces = self._generate(context, sampler, progress)

    def _generate(self, context: Context, sampler: Sampler, progress: Progress) -> Generator[str, None, None]:
        answer = self._answer
        if answer.finish_reason:
            return
        unread = answer.prompt[len(context) :]
        progress("prompt", 0, len(unread))
        for done, logits in context._read(unread):  # noqa: B007
            progress("prompt", done, len(unread))
            if self._is_closed:
                return
        while not self._is_closed:
            token = sampler(logits[0], context._tokens)
            if piece := answer.add(token):
                yield piece
            if answer.finish_reason or self._is_closed:
                return
            logits = feed_together([(context, [token], 1)])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def result(self) -> Completion | None:
        """None until the answer has ended or the stream was closed."""
        return self._answer.completion() if self._answer.finish_reason or self._is_closed else None

    def close(self) -> None:
        """Stop after the step in progress. Any thread may call this."""
        self._is_closed = True
        with suppress(ValueError):  # another thread is inside it, and will see the flag
            self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
