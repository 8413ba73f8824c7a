"""`Stream`: an answer's text, made as it is asked for."""

from collections.abc import Generator
from contextlib import suppress
from threading import Event
from typing import Self

from qcandle.generation.answer import Completion
from qcandle.generation.request import Request
from qcandle.runtime.context import CHUNK, step


def _pieces(request: Request, closed: Event) -> Generator[str, None, None]:
    answer = request.answer
    context = request.context
    runner = request.context._runner
    if answer.finish_reason:
        return
    request.begin(has_sequel=request.is_context_given)
    if answer.limit > 1:  # so that its kernels are not compiled in the middle of the text
        context._prepare_to_generate()
    total = len(request.unread)
    runner.progress("prompt", 0, total)
    while not (answer.finish_reason or closed.is_set()):
        with context._claim:
            feed = request.next_feed(CHUNK, may_guess=True)
            logits = step([feed])
            if request.unread:
                runner.progress("prompt", total - len(request.unread) + len(feed.ids), total)
            piece = "" if closed.is_set() else request.take(feed, logits)
        if piece:
            yield piece


class Stream:
    """An iterator of strings that join to the whole text."""

    def __init__(self, request: Request) -> None:
        self._answer = request.answer
        self._closed = Event()
        self._pieces = _pieces(request, self._closed)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def result(self) -> Completion | None:
        """None until the answer has ended or the stream was closed."""
        return self._answer.completion() if self._answer.finish_reason or self._closed.is_set() else None

    def close(self) -> None:
        """Stop after the step in progress. Any thread may call this."""
        self._closed.set()
        with suppress(ValueError):  # another thread is inside it, and will see the flag
            self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
