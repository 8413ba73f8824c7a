"""Completions: from a request's body to jobs for the engine, and from their results to a response."""

import asyncio
import copy
import json
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from fastapi.responses import Response, StreamingResponse

from qcandle.errors import QcandleError
from qcandle.generation import scoring
from qcandle.generation.constraint import SchemaConstraint
from qcandle.generation.request import Request
from qcandle.generation.sampling import nth_seed
from qcandle.model import Model
from qcandle.runtime.context import Context
from qcandle.server import schemas, tools
from qcandle.server.choices import ChatChoice, Choice, Echo, TextChoice
from qcandle.server.engine import Job
from qcandle.server.offsets import Offsets, offsets_in_source
from qcandle.server.sending import as_json, with_list

Start = Callable[[Sequence[Job]], None]  # hands jobs to the engine, for as long as the client is there
_COMPLETION_TOKENS = 16  # OpenAI's default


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
    def __init__(self, model: Model, name: str, new_context: Callable[[], Context], speculate: bool) -> None:
        self._model = model
        self._speculate = speculate
        self._name = name
        self._new_context = new_context

    def _requests(
        self, prompts: list[Any], body: schemas.Generation, options: Any
    ) -> list[tuple[Request, SchemaConstraint | None]]:
        """`n` for each prompt. This tokenizes and compiles, so it runs off the event loop."""
        max_length = self._new_context().max_length
        options = options | {"speculate": self._speculate}
        schema = options["json_schema"]
        unused = None if schema is None else SchemaConstraint(self._model.tokenizer, schema)
        requests = []
        for prompt in prompts:
            ids = self._model._encode(prompt, options, max_length, is_continued=True)
            for index in range(body.n or 1):
                constraint = copy.copy(unused)
                own = {"context": self._new_context(), "seed": nth_seed(body.seed, index), "json_schema": constraint}
                requests.append((self._model._request(ids, options | own), constraint))
        return requests

    def _echo(self, prompt: Any, ids: list[int], has_offsets: bool) -> Echo:
        tokenizer = self._model.tokenizer
        if isinstance(prompt, str):
            return Echo(prompt, list(offsets_in_source(tokenizer, ids, prompt)) if has_offsets else [])
        text = tokenizer.decode(token for token in ids if token < len(tokenizer))
        return Echo(text, list(map(Offsets(tokenizer).add, ids)) if has_offsets else [])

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
            wholes = [as_json(await choice.whole()) for choice in choices]
            return with_list(head | {"usage": _usage(choices, body.n or 1)}, "choices", wholes)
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
        self._model._check_generates()
        prompts = schemas.each_text(body.prompt, schemas.MAX_CHOICES // (body.n or 1))
        limit = body.max_tokens if "max_tokens" in body.model_fields_set else _COMPLETION_TOKENS
        options = body.options() | {"max_tokens": limit, "logprobs": body.logprobs, "parse_special": True}
        tokenizer = self._model.tokenizer
        choices = []
        echo = None
        for index, (request, constraint) in enumerate(await asyncio.to_thread(self._requests, prompts, body, options)):
            choice = TextChoice(index, request, constraint, tokenizer)
            which, repeat = divmod(index, body.n or 1)
            ids = request.answer.prompt
            if body.echo and not repeat:
                echo = await asyncio.to_thread(self._echo, prompts[which], ids, body.logprobs is not None)
            choice.echo = echo
            if body.echo and body.logprobs is not None:
                choice.prompt_scores = Job(scoring.read_logprobs(self._new_context(), ids, 1, body.logprobs))
                choice.jobs.insert(0, choice.prompt_scores)
            choices.append(choice)
        return await self._respond(choices, body, "text_completion", start)

    def _chat_requests(
        self, body: schemas.ChatBody, functions: dict[str, schemas.Function]
    ) -> list[tuple[Request, SchemaConstraint | None]]:
        variables = dict(body.chat_template_kwargs or {})
        if functions:
            variables["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools or []]
        options = body.options() | {
            "max_tokens": body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
            "template_variables": variables,
        }
        options |= {"json_schema": tools.call_schema(functions)} if tools.is_forced(body) else {}
        return self._requests([body.conversation()], body, options)

    async def chat(self, body: schemas.ChatBody, start: Start) -> Response:
        self._model._check_generates()
        tokenizer = self._model.tokenizer
        functions = tools.offered(body, tokenizer._tool_template or tokenizer.chat_template or "")
        requests = await asyncio.to_thread(self._chat_requests, body, functions)
        choices = [ChatChoice(index, *request, tokenizer) for index, request in enumerate(requests)]
        for choice in choices:
            choice.functions = functions
        return await self._respond(choices, body, "chat.completion", start)
