"""OpenAI's /v1/completions: a text is continued as it is."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from fastapi import Response

from qcandle.errors import InputError
from qcandle.generation import scoring
from qcandle.generation.logprobs import TokenLogprob
from qcandle.server import schemas
from qcandle.server.engine import Job
from qcandle.server.filling import Filling
from qcandle.server.offsets import Offsets, offsets_in_source
from qcandle.server.routes.choices import LEAST_LOGPROB, Choice, respond
from qcandle.server.sending import Json
from qcandle.server.served import ServedModel
from qcandle.server.visit import Visit
from qcandle.text.tokenizer import Tokenizer

_USUAL_MAX_TOKENS = 16  # OpenAI's


class CompletionBody(schemas.Choices):
    lacks = schemas.Choices.lacks | {"add_special_tokens": (True,)}

    prompt: schemas.Texts
    suffix: str | None = None
    echo: bool | None = None
    logprobs: schemas.Alternatives | None = None


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # of the prompt's tokens in it, if log-probabilities are wanted


class TextChoice(Choice):
    """With `echo`, `prompt_scores` is the job that gives the prompt's log-probabilities."""

    id_prefix = "cmpl-"
    whole_kind = part_kind = "text_completion"
    echo: Echo | None = None
    prompt_scores: Job | None = None

    def _part(self, text: str, entries: list[TokenLogprob], offsets: list[int], reason: str | None = None) -> Json:
        logprobs = None
        if self.answer.logprobs is not None:
            texts = [self._text(entry.token) for entry in entries]
            scores = [max(e.logprob, LEAST_LOGPROB) if e.logprob <= 0 else None for e in entries]
            tops = [
                {self._text(t): max(p, LEAST_LOGPROB) for t, p in reversed(e.top.items())} if e.logprob <= 0 else None
                for e in entries
            ]
            logprobs = {"tokens": texts, "token_logprobs": scores, "top_logprobs": tops, "text_offset": offsets}
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    async def parts(self) -> AsyncIterator[Json]:
        if self.echo is not None:
            first = TokenLogprob(self.answer.prompt[0], float("nan"), {})  # nothing predicts it
            entries = [first, *[entry async for entry in self.prompt_scores]] if self.prompt_scores else []
            yield self._part(self.echo.text, entries, self.echo.offsets)
        offsets = Offsets(self._tokenizer, len(self.echo.text) if self.echo else 0, self.answer.prompt)
        async for step in self.job:
            if step.text or step.logprobs:
                yield self._part(step.text, step.logprobs, [offsets.add(entry.token) for entry in step.logprobs])
        # Evaluation clients drop the last entry of an echo unseen, so the token that ended the turn must have one.
        ending = [self.answer.ending] if self.answer.ending and self.echo is not None else []
        yield self._part(
            "", ending, [offsets.add(entry.token) for entry in ending], self.answer.finish_reason or "stop"
        )

    async def whole(self) -> Json:
        parts = [part async for part in self.parts()]
        logprobs = parts[-1]["logprobs"] and {
            key: [x for part in parts for x in part["logprobs"][key]] for key in parts[-1]["logprobs"]
        }
        return parts[-1] | {"text": "".join(part["text"] for part in parts), "logprobs": logprobs}


def _echo(tokenizer: Tokenizer, prompt: Any, ids: list[int], has_offsets: bool) -> Echo:
    if isinstance(prompt, str):
        return Echo(prompt, list(offsets_in_source(tokenizer, ids, prompt)) if has_offsets else [])
    text = tokenizer.decode(token for token in ids if token < len(tokenizer))
    return Echo(text, list(map(Offsets(tokenizer).add, ids)) if has_offsets else [])


async def _prompts(body: CompletionBody, served: ServedModel) -> list[Any]:
    if not body.suffix:
        return schemas.each_text(body.prompt, schemas.MAX_CHOICES // (body.n or 1))
    if not isinstance(body.prompt, str) or body.echo:
        raise InputError("suffix goes with a prompt that is one string, and with no echo")
    prompt = await asyncio.to_thread(Filling(served.model).prompt, body.prompt, body.suffix)
    return [prompt.ids]


async def complete(body: CompletionBody, visit: Visit) -> Response:
    served = visit.served
    tokenizer = served.model.tokenizer
    options = body.options(tokenizer) | {"logprobs": body.logprobs, "parse_special": True}
    if options["max_tokens"] is None and "max_tokens" not in body.model_fields_set:
        options["max_tokens"] = _USUAL_MAX_TOKENS
    prompts = await _prompts(body, served)
    groups = await served.job_groups(prompts, options, body.n or 1)
    choices = list[TextChoice]()
    for prompt, jobs in zip(prompts, groups, strict=True):
        ids = jobs[0].answer.prompt
        echo = await asyncio.to_thread(_echo, tokenizer, prompt, ids, body.logprobs is not None) if body.echo else None
        for job in jobs:
            choice = TextChoice(len(choices), job, tokenizer)
            choice.echo = echo
            if echo and body.logprobs is not None:
                choice.prompt_scores = Job(scoring.read_logprobs(served.new_context(), ids, 1, body.logprobs))
                visit.start([choice.prompt_scores])
            choices.append(choice)
        visit.answer(jobs)
    return await respond(choices, body, visit)
