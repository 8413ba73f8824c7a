"""One request's dealings with the model that it chose."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from qcandle.server.engine import Client, Job
from qcandle.server.served import ServedModel


class Usage(NamedTuple):
    """In tokens."""

    prompt: int
    cached: int  # of the prompt's, which were not read again
    generated: int


class Visit:
    def __init__(self, served: ServedModel) -> None:
        self.served = served
        self.client = Client()
        self.answering = list[Job]()
        self.passage_tokens = 0  # of texts to embed or rerank
        self._first_answers = list[Job]()

    def start(self, jobs: Iterable[Job]) -> None:
        """The engine works on them for as long as the client is there."""
        for job in jobs:
            self.served.engine.submit(job, self.client)

    def answer(self, jobs: Sequence[Job]) -> None:
        """Start the answers to one prompt, which is counted once."""
        self._first_answers.append(jobs[0])
        self.answering += jobs
        self.start(jobs)

    async def ask(self, prompt: Any, options: dict[str, Any], count: int = 1) -> list[Job]:
        (jobs,) = await self.served.job_groups([prompt], options, count)
        self.answer(jobs)
        return jobs

    def usage(self) -> Usage:
        return Usage(
            prompt=self.passage_tokens + sum(len(job.answer.prompt) for job in self._first_answers),
            cached=sum(job.reused_tokens for job in self._first_answers),
            generated=sum(len(job.answer.tokens) for job in self.answering),
        )
