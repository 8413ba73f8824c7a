"""`Stream`: an answer's text, made as it is asked for."""

import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Self

from qcandle.generation.answer import Completion
from qcandle.generation.request import Request
from qcandle.replies.events import Event
from qcandle.runtime.context import CHUNK, step


def _steps(request: Request, closed: threading.Event) -> Generator[str, None, None]:
    """The text of each, which may be empty."""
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
        yield piece


class Stream:
    """An iterator of strings that join to the whole text."""

    def __init__(self, request: Request) -> None:
        self._answer = request.answer
        self._closed = threading.Event()
        self._steps = _steps(request, self._closed)
        self._events_given = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(filter(None, self._steps))

    def events(self) -> Iterator[Event]:
        """In place of the text: the reasoning, content and tool calls in it, as they come."""
        events = self._answer.events
        while self._events_given < len(events) or next(self._steps, None) is not None:
            if self._events_given < len(events):
                self._events_given += 1
                yield events[self._events_given - 1]

    @property
    def result(self) -> Completion | None:
        """None until the answer has ended or the stream was closed."""
        return self._answer.completion() if self._answer.finish_reason or self._closed.is_set() else None

    def close(self) -> None:
        """Stop after the step in progress. Any thread may call this."""
        self._closed.set()
        with suppress(ValueError):  # another thread is inside it, and will see the flag
            self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
