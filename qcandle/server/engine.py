"""The one thread that runs the model for every client."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue
from typing import Any

from qcandle.backends.cpu.plan import sharing_the_gil
from qcandle.generation.batching import advance
from qcandle.generation.request import Request
from qcandle.runtime.context import Context, shared_length

_END: Any = object()
_WORTH_TAKING = 128  # shared tokens, for which another conversation's context is given up


class Job:
    """Work for the engine: a `Request`, whose items are pieces of text, or else an iterator of any items."""

    def __init__(self, work: Request | Iterator[Any], items_in_turn: int = 1) -> None:
        self.work = work
        self.items_in_turn = items_in_turn
        self.is_cancelled = False
        self.reused_tokens = 0
        self._loop = asyncio.get_running_loop()
        self._items = asyncio.Queue[Any]()

    def put(self, item: Any) -> None:
        with suppress(RuntimeError):  # the server has ended
            self._loop.call_soon_threadsafe(self._items.put_nowait, item)

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (item := await self._items.get()) is not _END:
            if isinstance(item, Exception):
                raise item
            yield item


class Engine:
    def __init__(self, new_context: Callable[[], Context], parallel: int) -> None:
        self.new_context = new_context
        self._parallel = parallel
        self._inbox = SimpleQueue[Job]()
        self._waiting = deque[Job]()
        self._running = list[Job]()
        self._idle: deque[Context] = deque(maxlen=parallel)  # of finished requests, for their prefixes
        threading.Thread(target=self._serve, name="qcandle-engine", daemon=True).start()

    def submit(self, job: Job) -> Job:
        self._inbox.put(job)
        return job

    def _serve(self) -> None:
        with sharing_the_gil():
            while True:
                while not (self._inbox.empty() and (self._waiting or self._running)):
                    self._waiting.append(self._inbox.get())
                for job in [job for job in (*self._waiting, *self._running) if job.is_cancelled]:
                    self._end(job)
                while self._waiting and len(self._running) < self._parallel:
                    self._running.append(self._waiting.popleft())
                    self._guarded(self._begin, self._running[-1:])
                self._guarded(self._generate, [job for job in self._running if isinstance(job.work, Request)])
                self._guarded(self._iterate, [job for job in self._running if not isinstance(job.work, Request)][:1])

    def _guarded(self, action: Callable[[list[Job]], None], jobs: list[Job]) -> None:
        """A failure, such as running out of memory, ends the jobs that met it and not the engine."""
        try:
            if jobs:
                action(jobs)
        except Exception as error:
            for job in [job for job in jobs if job in self._running]:
                self._end(job, error)

    def _begin(self, jobs: list[Job]) -> None:
        request = jobs[0].work
        if not isinstance(request, Request):
            return
        if request.answer.finish_reason:
            self._end(jobs[0])
            return
        shared = {context: shared_length(context._sequence.tokens, request.answer.prompt) for context in self._idle}
        best = max(shared, key=shared.__getitem__, default=None)
        if best and shared[best] >= min(_WORTH_TAKING, (len(best) + 1) // 2):
            self._idle.remove(best)
            request.context = best
        request.begin()
        jobs[0].reused_tokens = len(request.context)

    def _generate(self, jobs: list[Job]) -> None:
        requests: list[Any] = [job.work for job in jobs]
        for job, request, outcome in zip(jobs, requests, advance(requests), strict=True):
            if isinstance(outcome, str) and not request.unread:
                job.put((outcome, len(request.answer.tokens)))
            if not isinstance(outcome, str) or request.answer.finish_reason:
                self._end(job, None if isinstance(outcome, str) else outcome)

    def _iterate(self, jobs: list[Job]) -> None:
        (job,) = jobs
        assert not isinstance(job.work, Request)
        items = list(islice(job.work, job.items_in_turn))
        for item in items:
            job.put(item)
        if len(items) < job.items_in_turn:
            self._end(job)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        (self._running if job in self._running else self._waiting).remove(job)
        if isinstance(job.work, Request):
            if len(job.work.context) and not error:
                self._idle.append(job.work.context)
            job.work.context = self.new_context()  # so that a slow reader holds no cache
        job.put(error or _END)
