"""OpenAI's /v1/responses."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any, Literal

from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel

from qcandle.errors import InputError
from qcandle.server.constraints import ResponseFormat
from qcandle.server.conversing import Block, Change, Conversing, History, changes, function_tool
from qcandle.server.engine import Job
from qcandle.server.errors import Failure
from qcandle.server.schemas import ListOf, TokenLimit
from qcandle.server.sending import Json, event_stream, new_id
from qcandle.server.served import ServedModel
from qcandle.server.stored import Store
from qcandle.server.visit import Visit

_LOGPROBS = "message.output_text.logprobs"
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_NAMES = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class Tool(BaseModel):
    """A function, or a namespace of them."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    tools: "list[Tool] | None" = None

    def functions(self) -> "list[Tool]":
        members = (self.tools or []) if self.type == "namespace" else [self]
        if other := next((tool.type for tool in members if tool.type != "function"), None):
            advice = '; in Codex, set web_search = "disabled"' if other.startswith("web_search") else ""
            raise InputError(f"a tool of type {other[:40]!r} is not supported here, only functions are{advice}")
        return members


class NamedTool(BaseModel):
    type: Literal["function"]
    name: str


class TextSettings(BaseModel):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(Conversing):
    lacks = Conversing.lacks | {"background": (False,), "context_management": ([],), "conversation": (), "prompt": ()}

    input: str | ListOf[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: TokenLimit | None = None
    tools: ListOf[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    text: TextSettings | None = None
    include: ListOf[str] | None = None
    metadata: dict[str, str] | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        return super().formats() | {"text.format": self.text.format if self.text else None}

    def items(self, store: Store) -> list[Json]:
        """Those of the earlier response, and then the new ones."""
        items = store.items(self.previous_response_id) if self.previous_response_id else []
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            items += store.items(str(item.get("id"))) if item.get("type") == "item_reference" else [item]
        return items

    def conversation_options(self, served: ServedModel) -> dict[str, Any]:
        if _LOGPROBS in (self.include or []):
            raise InputError(f"{_LOGPROBS} is not supported here: /v1/chat/completions gives them")
        options = super().conversation_options(served)
        choice = self.tool_choice
        options["tool_choice"] = {"function": {"name": choice.name}} if isinstance(choice, NamedTool) else choice
        functions = [function for tool in self.tools or [] for function in tool.functions()]
        options["tools"] = [function_tool(f.name, f.description, f.parameters, f.strict) for f in functions]
        return options | ({} if self.max_output_tokens is None else {"max_tokens": self.max_output_tokens})


def _add_item(history: History, item: Json) -> None:
    match item:
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            history.add_call(call_id, name, arguments)
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            history.add_result(call_id, output)
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary")
            texts = [part.get("text") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
            history.add_thought("".join(text for text in texts if isinstance(text, str)))
        case {"role": str(role), "content": content} if item.get("type") in (None, "message"):
            history.add(role, content)
        case _:
            kind = str(item.get("type", "message"))[:40]
            raise InputError(f"an item of type {kind!r} cannot be read: only whole messages, thoughts and calls can")


def _conversation(instructions: str | None, items: list[Json]) -> list[Json]:
    history = History()
    if instructions:
        history.add("system", instructions)
    for item in items:
        _add_item(history, item)
    if not history.messages:
        raise InputError("input is empty")
    return history.messages


class _Output:
    """A response as it grows, and the events that tell of it."""

    def __init__(self, body: ResponsesBody, job: Job, visit: Visit) -> None:
        self._job = job
        self._visit = visit
        self._name = new_id("")
        self._numbers = count()
        self.items: list[Json] = []
        given = body.model_dump(include={"instructions", "max_output_tokens", "previous_response_id", "metadata"})
        self.head = given | {
            "id": f"resp_{self._name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": visit.served.name,
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": body.store is not False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tool_choice": body.model_dump(include={"tool_choice"})["tool_choice"] or "auto",
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools or []],
        }
        self._namespaces = {f.name: {"namespace": tool.name} for tool in body.tools or [] for f in tool.tools or []}

    def event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def beginning(self) -> Json:
        return self.head | {"status": "in_progress", "output": [], "usage": None}

    def failure(self, failure: Failure) -> Json:
        error = {"code": "server_error", "message": failure.message}
        return self.event("failed", response=self.head | {"status": "failed", "output": self.items, "error": error})

    def whole(self) -> Json:
        usage = self._visit.usage()
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": self._job.answer.reasoning_tokens},
            "total_tokens": usage.prompt + usage.generated,
        }
        ending: Json = {"status": "completed"}
        if self._job.answer.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self.head | ending | {"output": self.items, "usage": counts}

    def _part(self, block: Block, text: str) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._name}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        has_ended = status != "in_progress"
        head = {"id": self._id(block), "status": status}
        if block.kind == "call":
            arguments = block.text if has_ended else ""
            return (
                head
                | self._namespaces.get(block.name, {})
                | {
                    "type": "function_call",
                    "call_id": block.call_id,
                    "name": block.name,
                    "arguments": arguments,
                }
            )
        kind = (
            {"type": "reasoning", "summary": []}
            if block.kind == "reasoning"
            else {"type": "message", "role": "assistant"}
        )
        return head | kind | {"content": [self._part(block, block.text)] if has_ended else []}

    def events_of(self, change: Change) -> Iterator[Json]:
        what, block = change
        place = {"output_index": block.index}
        inside = place | {"item_id": self._id(block)} | ({} if block.kind == "call" else {"content_index": 0})
        name = _TEXT_NAMES[block.kind]
        extras: Json = {"logprobs": []} if block.kind == "content" else {}
        if what == "opened":
            yield self.event("output_item.added", **place, item=self._item(block, "in_progress"))
            if block.kind != "call":
                yield self.event("content_part.added", **inside, part=self._part(block, ""))
        elif what == "grew":
            yield self.event(f"{name}.delta", **inside, **extras, delta=block.pieces[-1])
        else:
            if block.kind == "call":
                yield self.event(f"{name}.done", **inside, name=block.name, arguments=block.text)
            else:
                yield self.event(f"{name}.done", **inside, **extras, text=block.text)
                yield self.event("content_part.done", **inside, part=self._part(block, block.text))
            item = self._item(block, "incomplete" if block.is_broken else "completed")
            self.items += [] if block.is_broken else [item]
            yield self.event("output_item.done", **place, item=item)


class Responses:
    def __init__(self) -> None:
        self._store = Store()

    async def create(self, body: ResponsesBody, visit: Visit) -> Response:
        items = body.items(self._store)
        (job,) = await visit.ask(_conversation(body.instructions, items), body.conversation_options(visit.served))
        output = _Output(body, job, visit)

        async def events() -> AsyncIterator[Json]:
            yield output.event("created", response=output.beginning())
            yield output.event("in_progress", response=output.beginning())
            async for change in changes(job):
                for event in output.events_of(change):
                    yield event
            whole = output.whole()
            if whole["store"]:
                for item in output.items:
                    self._store.add(item["id"], [item])
                self._store.add(whole["id"], items + output.items)
            yield output.event(whole["status"], response=whole)

        if body.stream:
            return event_stream(events(), output.failure)
        async for _ in events():
            pass
        return JSONResponse(output.whole())
