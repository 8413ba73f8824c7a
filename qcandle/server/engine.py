"""The one thread that generates for a model's clients. What may be slow runs beside it, on that client's thread."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple

from qcandle.backends.cpu.plan import sharing_the_gil
from qcandle.generation.answer import Answer
from qcandle.generation.batching import advance
from qcandle.generation.logprobs import TokenLogprob
from qcandle.generation.request import Request
from qcandle.replies.events import Event, joined_events
from qcandle.runtime.context import Context, shared_length

_END: Any = object()
_WORTH_TAKING = 128  # shared tokens, for which another conversation's context is used
_WORTH_KEEPING = 128  # tokens of that conversation's own, for which it is copied and not taken
_PATIENCE = 0.02  # seconds that a step waits for a constraint, before it goes on without that answer


@dataclass
class Timing:
    """Of an answer, by `perf_counter`. What has not happened yet is at 0."""

    began_at: float = 0
    first_token_at: float = 0
    last_token_at: float = 0

    def note_token(self) -> None:
        self.last_token_at = perf_counter()
        self.first_token_at = self.first_token_at or self.last_token_at

    @property
    def prompt_seconds(self) -> float:
        return max(0, self.first_token_at - self.began_at)

    @property
    def generation_seconds(self) -> float:
        return self.last_token_at - self.first_token_at


class Step(NamedTuple):
    """What an answer has gained."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob]
    events: list[Event]


class Job:
    """Work for the engine: a `Request`, whose items are its `Step`s, or else an iterator of any items."""

    client: "Client"

    def __init__(self, work: Request | Iterator[Any]) -> None:
        self.work = work
        self.constraint = work.constraint if isinstance(work, Request) else None
        self.aside: Future[Any] | None = None  # what its client's thread is doing for it
        self.reused_tokens = 0
        self.timing = Timing()
        self._tokens_put = 0
        self._events_put = 0
        self._loop = asyncio.get_running_loop()
        self._items = asyncio.Queue[Any]()

    @property
    def answer(self) -> Answer:
        assert isinstance(self.work, Request)
        return self.work.answer

    @property
    def is_ready(self) -> bool:
        return self.aside is None or self.aside.done()

    def put(self, item: Any) -> None:
        with suppress(RuntimeError):  # the server has ended
            self._loop.call_soon_threadsafe(self._items.put_nowait, item)

    def put_step(self, text: str) -> None:
        answer = self.answer
        first = self._tokens_put
        events = joined_events(answer.events[self._events_put :])
        self._tokens_put = len(answer.tokens)
        self._events_put = len(answer.events)
        self.timing.note_token()
        self.put(Step(text, answer.tokens[first:], (answer.logprobs or [])[first:], events))

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (item := await self._items.get()) is not _END:
            if isinstance(item, Exception):
                raise item
            yield item
            await asyncio.sleep(0)  # a long backlog would keep the event loop from other clients


class Client:
    """What the jobs of one HTTP request share."""

    def __init__(self) -> None:
        self.has_left = False
        self.error: Exception | None = None  # of any of its jobs, which ends them all
        self.thread = ThreadPoolExecutor(1, "qcandle-client")  # started by its first use

    @property
    def is_over(self) -> bool:
        return self.has_left or self.error is not None


class _Idle(NamedTuple):
    """A finished request's."""

    context: Context
    prompt_length: int


def _drain(job: Job, items: Iterator[Any]) -> None:
    with sharing_the_gil():
        while not job.client.is_over and (item := next(items, _END)) is not _END:
            job.put(item)


class Engine:
    def __init__(self, new_context: Callable[[], Context], parallel: int) -> None:
        self.new_context = new_context
        self._parallel = parallel
        self._inbox = SimpleQueue[Job | None]()  # None only wakes the thread
        self.waiting = list[Job]()
        self.running = list[Job]()
        self._idle: deque[_Idle] = deque(maxlen=parallel)  # kept for their prefixes
        threading.Thread(target=self._serve, name="qcandle-engine", daemon=True).start()

    def submit(self, job: Job, client: Client) -> None:
        job.client = client
        self._inbox.put(job)

    def _serve(self) -> None:
        with sharing_the_gil():
            while True:
                self._take_news()
                self._end_finished()
                while job := self._next_to_begin():
                    self.waiting.remove(job)
                    self.running.append(job)
                    self._guarded(self._begin, [job])
                answering = [job for job in self.running if isinstance(job.work, Request) and job.is_ready]
                self._guarded(self._generate, answering)
                if preparing := [job.aside for job in answering if job.aside]:
                    wait(preparing, _PATIENCE)

    def _take_news(self) -> None:
        """Sleeps while there is nothing to do."""
        has_work = any(job.is_ready for job in self.running) or self._next_to_begin() is not None
        while not (has_work and self._inbox.empty()):
            if job := self._inbox.get():
                self.waiting.append(job)
            has_work = True

    def _end_finished(self) -> None:
        for job in [job for job in (*self.waiting, *self.running) if job.is_ready]:
            if job.client.is_over:
                self._end(job, job.client.error)
            elif job.aside and not isinstance(job.work, Request):
                self._guarded(self._conclude, [job])

    def _next_to_begin(self) -> Job | None:
        """The client with the fewest places goes first, and one with none need not wait for another's second."""
        places = Counter(job.client for job in self.running)
        if len(places) >= self._parallel:
            return None
        job = min(self.waiting, key=lambda job: places[job.client], default=None)
        return job if job and (len(self.running) < self._parallel or not places[job.client]) else None

    def _guarded(self, action: Callable[[list[Job]], None], jobs: list[Job]) -> None:
        """A failure, such as running out of memory, ends the jobs that met it and not the engine."""
        try:
            if jobs:
                action(jobs)
        except Exception as error:
            for job in [job for job in jobs if job in self.running]:
                self._end(job, error)

    def _set_aside(self, job: Job, action: Callable[[], Any]) -> None:
        job.aside = job.client.thread.submit(lambda: None if job.client.is_over else action())
        job.aside.add_done_callback(lambda _: self._inbox.put(None))

    def _begin(self, jobs: list[Job]) -> None:
        (job,) = jobs
        work = job.work
        if not isinstance(work, Request):
            self._set_aside(job, lambda: _drain(job, work))
        elif work.answer.finish_reason:
            self._end(job)
        else:
            job.timing.began_at = perf_counter()
            self._reuse_context(work)
            work.begin(has_sequel=True)
            job.reused_tokens = len(work.context)
        while len(self._idle) + len(self.running) > 2 * self._parallel:
            self._idle.popleft()

    def _reuse_context(self, request: Request) -> None:
        """One that must be read again still shows where a checkpoint is wanted."""
        shared = {idle: shared_length(idle.context._sequence.tokens, request.answer.prompt) for idle in self._idle}
        worthy = [idle for idle in shared if shared[idle] >= min(_WORTH_TAKING, (len(idle.context) + 1) // 2)]
        if not worthy:
            return

        def merit(idle: _Idle) -> tuple[int, int, int]:
            return idle.context._sequence.reachable(shared[idle]), shared[idle], -idle.prompt_length

        best = max(worthy, key=merit)
        if best.prompt_length - shared[best] >= _WORTH_KEEPING and self._parallel > 1:  # with one place, it would go
            request.context = best.context.copy()
        else:
            self._idle.remove(best)
            request.context = best.context

    def _generate(self, jobs: list[Job]) -> None:
        jobs = [job for job in jobs if not job.client.is_over]
        requests: list[Any] = [job.work for job in jobs]
        for job, request, outcome in zip(jobs, requests, advance(requests) if jobs else [], strict=True):
            if isinstance(outcome, str) and not request.unread:
                job.put_step(outcome)
            if not isinstance(outcome, str) or request.answer.finish_reason:
                self._end(job, None if isinstance(outcome, str) else outcome)
            elif job.constraint:
                self._set_aside(job, job.constraint.prepare)

    def _conclude(self, jobs: list[Job]) -> None:
        (job,) = jobs
        assert job.aside
        job.aside.result()
        self._end(job)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        job.client.error = job.client.error or error
        if isinstance(job.work, Request):
            if len(job.work.context) and not error:
                self._idle.append(_Idle(job.work.context, len(job.work.answer.prompt)))
            job.work.context = self.new_context()  # so that a slow reader holds no cache
        if job.constraint:
            job.constraint.close()
        job.put(error or _END)
