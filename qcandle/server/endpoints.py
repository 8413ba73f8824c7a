"""From a request's body to jobs for the engine, and from their results to a response."""

import asyncio
import base64
import json
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import numpy as np
from fastapi.responses import JSONResponse, Response, StreamingResponse

from qcandle.errors import InputError, QcandleError
from qcandle.generation import scoring
from qcandle.generation.request import Request
from qcandle.generation.sampling import nth_seed
from qcandle.model import Model
from qcandle.runtime.context import Context
from qcandle.server import schemas, tools
from qcandle.server.choices import ChatChoice, Choice, TextChoice
from qcandle.server.engine import Job

Start = Callable[[Sequence[Job]], None]  # hands jobs to the engine, for as long as the client is there
_COMPLETION_TOKENS = 16  # OpenAI's default
_SCORES_IN_TURN = 64


def error_body(message: str, kind: str = "invalid_request_error", code: str | None = None) -> dict[str, Any]:
    readable = message.encode("utf-8", "backslashreplace").decode()
    return {"error": {"message": readable, "type": kind, "param": None, "code": code}}


def _usage(choices: Sequence[Choice], per_prompt: int) -> dict[str, Any]:
    prompt = sum(len(choice.answer.prompt) for choice in choices[::per_prompt])
    completion = sum(len(choice.answer.tokens) for choice in choices)
    details = {"cached_tokens": sum(choice.job.reused_tokens for choice in choices[::per_prompt])}
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return counts | {"prompt_tokens_details": details}


class Endpoints:
    def __init__(self, model: Model, name: str, new_context: Callable[[], Context]) -> None:
        self._model = model
        self._name = name
        self._new_context = new_context

    def _requests(self, prompts: list[Any], body: schemas.Generation, options: dict[str, Any]) -> list[Request]:
        """`n` for each prompt. This tokenizes, so it runs off the event loop."""
        requests = []
        for prompt in prompts:
            ids = self._model._encode(prompt, options)  # type: ignore[arg-type]
            for index in range(body.n or 1):
                own: Any = options | {
                    "context": self._new_context(),
                    "seed": nth_seed(body.seed, index),
                }
                requests.append(self._model._request(ids, own))
        return requests

    async def _respond(self, choices: Sequence[Choice], body: schemas.Generation, kind: str, start: Start) -> Response:
        start([job for choice in choices for job in choice.jobs])
        prefix, is_chat = ("chatcmpl", True) if kind == "chat.completion" else ("cmpl", False)
        head = {
            "id": f"{prefix}-{os.urandom(12).hex()}",
            "object": kind,
            "created": int(time.time()),
            "model": self._name,
        }
        if not body.stream:
            return JSONResponse(
                head | {"choices": [await choice.whole() for choice in choices], "usage": _usage(choices, body.n or 1)}
            )
        head["object"] = f"{kind}.chunk" if is_chat else kind

        async def events() -> AsyncIterator[str]:
            try:
                for choice in choices:
                    async for part in choice.parts():
                        yield f"data: {json.dumps(head | {'choices': [part]})}\n\n"
                if body.stream_options and body.stream_options.include_usage:
                    yield f"data: {json.dumps(head | {'choices': [], 'usage': _usage(choices, body.n or 1)})}\n\n"
            except (QcandleError, MemoryError) as error:
                yield f"data: {json.dumps(error_body(str(error) or 'out of memory'))}\n\n"
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream", headers={"cache-control": "no-cache"})

    async def complete(self, body: schemas.CompletionBody, start: Start) -> Response:
        prompts = schemas.each_text(body.prompt, schemas.MAX_CHOICES // (body.n or 1))
        limit = body.max_tokens if "max_tokens" in body.model_fields_set else _COMPLETION_TOKENS
        options = body.options() | {"max_tokens": limit, "logprobs": body.logprobs, "parse_special": True}
        tokenizer = self._model.tokenizer
        choices = []
        for index, request in enumerate(await asyncio.to_thread(self._requests, prompts, body, options)):
            choice = TextChoice(index, request, tokenizer)
            prompt = prompts[index // (body.n or 1)]
            ids = request.answer.prompt
            if body.echo:
                choice.echo = (
                    prompt if isinstance(prompt, str) else tokenizer.decode(t for t in ids if t < len(tokenizer))
                )
            if body.echo and body.logprobs is not None:
                choice.prompt_scores = Job(
                    scoring.read_logprobs(self._new_context(), ids, 1, body.logprobs), _SCORES_IN_TURN
                )
                choice.jobs.insert(0, choice.prompt_scores)
            choices.append(choice)
        return await self._respond(choices, body, "text_completion", start)

    async def chat(self, body: schemas.ChatBody, start: Start) -> Response:
        tokenizer = self._model.tokenizer
        variables = dict(body.chat_template_kwargs or {})
        functions = tools.offered(body, tokenizer._tool_template or tokenizer.chat_template or "")
        if functions:
            variables["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools or []]
        options = body.options() | {
            "max_tokens": body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
            "template_variables": variables,
        }
        options |= {"json_schema": tools.call_schema(functions)} if tools.is_forced(body) else {}
        requests = await asyncio.to_thread(self._requests, [body.conversation()], body, options)
        choices = [ChatChoice(index, request, tokenizer) for index, request in enumerate(requests)]
        for choice in choices:
            choice.functions = functions
        return await self._respond(choices, body, "chat.completion", start)

    async def embed(self, body: schemas.EmbeddingBody, start: Start) -> Response:
        texts = schemas.each_text(body.input, schemas.MAX_EMBEDDINGS)
        width = self._model._config.width
        if (body.dimensions or width) > width:
            raise InputError(f"dimensions is {body.dimensions}, but this model's embeddings have {width}")
        encoded = await asyncio.to_thread(
            lambda: [self._new_context()._checked(self._model._encode(t, {}), 0) for t in texts]
        )
        job = Job(self._model.embed([ids], normalize=False)[0, : body.dimensions] for ids in encoded)
        data = list[Any]()
        start([job])
        async for vector in job:
            unit = vector / (np.linalg.norm(vector) or 1)
            shown = base64.b64encode(unit.tobytes()).decode() if body.encoding_format == "base64" else unit.tolist()
            data.append({"object": "embedding", "index": len(data), "embedding": shown})
        count = sum(map(len, encoded))
        return JSONResponse(
            {
                "object": "list",
                "data": data,
                "model": self._name,
                "usage": {"prompt_tokens": count, "total_tokens": count},
            }
        )
