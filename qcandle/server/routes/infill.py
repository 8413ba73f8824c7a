"""llama.cpp's /infill, by which editors complete code."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field

from qcandle.model import Model
from qcandle.server.engine import Job
from qcandle.server.errors import Failure
from qcandle.server.filling import ConfidentFilling, Filling
from qcandle.server.schemas import Generation, ListOf
from qcandle.server.sending import Json, event_stream
from qcandle.server.visit import Visit


class File(BaseModel):
    filename: str = "other"
    text: str


class InfillBody(Generation):
    needs = "infill"

    input_prefix: str
    input_suffix: str
    input_extra: ListOf[File] | None = None
    prompt: str | None = None  # the start of the cursor's line
    n_indent: Annotated[int, Field(ge=0, le=10_000)] | None = None
    t_max_predict_ms: float | None = None
    return_tokens: bool | None = None
    response_fields: ListOf[str] | None = None


def _options(body: InfillBody, model: Model) -> dict[str, Any]:
    if "infill" not in (body.samplers or []):
        return body.options(model.tokenizer)
    others = [name for name in body.samplers or [] if name != "infill"]
    options = body.model_copy(update={"samplers": others}).options(model.tokenizer)
    sampler = ConfidentFilling(model.tokenizer, model._sampling.changed(options))
    return options | {"logits_processor": sampler, "top_k": 0, "top_p": 1, "min_p": 0}


def _timings(stage: str, tokens: int, seconds: float) -> Json:
    rate = tokens / seconds if seconds else 0
    return {f"{stage}_n": tokens, f"{stage}_ms": 1000 * seconds, f"{stage}_per_second": rate}


def _selected(fields: Json, paths: list[str]) -> Json:
    """A path such as "timings/prompt_n" leads into a field."""
    nested = {f"timings/{name}": value for name, value in fields["timings"].items()}
    return {path: value for path, value in (fields | nested).items() if path in paths}


class _Suggestion:
    def __init__(self, body: InfillBody, job: Job) -> None:
        self._body = body
        self._job = job
        self._is_cut = False
        self._text = ""
        self._count = 0

    def _cut(self, piece: str) -> int | None:
        """Where it ends in this piece: at a line that is indented too little, or at a line's end once time is up."""
        if indent := self._body.n_indent:
            line = self._text[max(0, self._text.rfind("\n")) :]
            if shallow := re.search(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])", line + piece):
                return shallow.end() - len(line)
        is_late = 0 < (self._body.t_max_predict_ms or 0) < 1000 * self._job.timing.generation_seconds
        return piece.index("\n") + 1 if is_late and "\n" in piece else None

    async def pieces(self) -> AsyncIterator[Json]:
        async for step in self._job:
            cut = self._cut(step.text)
            self._count += len(step.tokens)
            self._text += step.text[:cut]
            yield {"index": 0, "content": step.text[:cut], "tokens": step.tokens, "stop": False}
            if cut is not None:
                self._is_cut = True
                return

    def result(self, head: Json) -> Json:
        """In a stream, the text and the tokens have been sent already."""
        body, job, answer = self._body, self._job, self._job.answer
        word = "" if self._is_cut else answer.stop_text or ""
        stop_type = "limit" if self._is_cut or answer.finish_reason != "stop" else "word" if word else "eos"
        timings = {"cache_n": job.reused_tokens}
        timings |= _timings("prompt", len(answer.prompt) - job.reused_tokens, job.timing.prompt_seconds)
        timings |= _timings("predicted", self._count, job.timing.generation_seconds)
        fields = head | {
            "index": 0,
            "content": "" if body.stream else self._text,
            "tokens": answer.tokens[: self._count] if body.return_tokens and not body.stream else [],
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": word,
            "tokens_evaluated": len(answer.prompt),
            "tokens_predicted": self._count,
            "tokens_cached": len(answer.prompt) + self._count,
            "timings": timings,
        }
        return _selected(fields, body.response_fields) if body.response_fields else fields


async def infill(body: InfillBody, visit: Visit) -> Response:
    served = visit.served
    options = _options(body, served.model)
    most_kept = served.context_length // 4
    kept_for_answer = most_kept if options["max_tokens"] in (None, -1) else min(options["max_tokens"], most_kept)
    prompt = await asyncio.to_thread(
        Filling(served.model).prompt,
        body.input_prefix + (body.prompt or ""),
        body.input_suffix,
        [(file.filename, file.text) for file in body.input_extra or []],
        served.context_length - kept_for_answer,
    )
    (job,) = await visit.ask(prompt.ids, options)
    suggestion = _Suggestion(body, job)

    async def events() -> AsyncIterator[Json]:
        async for piece in suggestion.pieces():
            yield piece
        yield suggestion.result({"model": served.name, "truncated": prompt.is_truncated})

    if body.stream:
        return event_stream(events(), Failure.for_openai)
    return JSONResponse([event async for event in events()][-1])
