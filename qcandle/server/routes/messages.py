"""Anthropic's /v1/messages."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field

from qcandle.errors import InputError
from qcandle.generation.effort import SWITCHES
from qcandle.server.constraints import ResponseFormat
from qcandle.server.conversing import Block, Conversing, History, changes, function_tool, whole_blocks
from qcandle.server.engine import Job
from qcandle.server.errors import Failure
from qcandle.server.schemas import ListOf, Stops
from qcandle.server.sending import Json, event_stream, new_id
from qcandle.server.served import ServedModel
from qcandle.server.visit import Usage, Visit

_STAMP = re.compile("x-anthropic-billing-header:.*")  # Claude Code's, which would make each prompt new from its start
_SIGNATURE = "unsigned"  # clients send a thought back only if it has one
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | ListOf[Json]


class Tool(BaseModel):
    type: Literal["custom"] | None = None  # the others run on Anthropic's servers, or have schemas that only it knows
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def options(self) -> Json:
        choice = {"any": "required", "tool": {"function": {"name": self.name}}}.get(self.type, self.type)
        return {"tool_choice": choice} | ({"parallel_tool_calls": False} if self.disable_parallel_tool_use else {})


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputConfig(BaseModel):
    effort: str | None = None
    format: ResponseFormat | None = None


def _add_block(history: History, role: str, block: Json) -> None:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            if role != "assistant" and history.messages and history.messages[-1]["role"] == role:
                history.messages[-1]["content"].append(text)
            else:
                history.add(role, [text])
        case {"type": "thinking", "thinking": str(text)}:
            history.add_thought(text)
        case {"type": "redacted_thinking"}:
            pass
        case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
            history.add_call(call_id, name, arguments)
        case {"type": "tool_result", "tool_use_id": str(call_id)}:
            content = block.get("content") or []
            parts = content if isinstance(content, list) else [content]
            history.add_result(call_id, ["Error:", *parts] if block.get("is_error") else parts)
        case _:
            kind = str(block.get("type"))[:40]
            raise InputError(f"a block of type {kind!r} cannot be read: only text, thoughts and whole tool calls can")


class MessagesBody(Conversing):
    lacks = Conversing.lacks | {"container": (), "mcp_servers": ([],), "thread": (), "compaction": ()}

    messages: Annotated[ListOf[Turn], Field(min_length=1)]
    system: str | ListOf[Json] | None = None
    stop_sequences: Stops | None = None
    tools: ListOf[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        own = {
            "output_format": self.output_format,
            "output_config.format": (self.output_config or OutputConfig()).format,
        }
        return super().formats() | own

    def conversation(self) -> list[Json]:
        history = History()
        for turn in [*([Turn(role="system", content=self.system)] if self.system else []), *self.messages]:
            blocks = [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content
            blocks = [block for block in blocks if not _STAMP.fullmatch(str(block.get("text")))]
            for block in blocks or [{"type": "text", "text": ""}]:
                _add_block(history, turn.role, block)
        return history.messages

    def conversation_options(self, served: ServedModel) -> dict[str, Any]:
        options = super().conversation_options(served) | (self.tool_choice.options() if self.tool_choice else {})
        options["tools"] = [function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools or []]
        options["stop"] += self.stop_sequences or []
        if self.continue_final_message is None:
            options["continue_final_message"] = self.messages[-1].role == "assistant"
        if self.output_config and self.output_config.effort:
            options["reasoning_effort"] = self.output_config.effort
        if self.thinking and self.thinking.type == "disabled":
            options["reasoning_effort"] = "none"
        elif self.thinking:
            options["template_variables"] = dict.fromkeys(SWITCHES, True) | options["template_variables"]
            if self.thinking.budget_tokens is not None:
                options["max_reasoning_tokens"] = self.thinking.budget_tokens
        return options


def _content(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if block.kind == "content":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(text or "{}")}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
    }


def _ending(job: Job, *, has_called: bool) -> Json:
    answer = job.answer
    if answer.finish_reason == "length":
        reason = "max_tokens"
    else:
        reason = "tool_use" if has_called else "stop_sequence" if answer.stop_text else "end_turn"
    return {"stop_reason": reason, "stop_sequence": answer.stop_text if reason == "stop_sequence" else None}


async def _events(head: Json, job: Job, visit: Visit) -> AsyncIterator[Json]:
    usage = _usage(Usage(len(job.answer.prompt), cached=0, generated=0))
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    yield {"type": "message_start", "message": head | empty}
    has_called = False
    async for what, block in changes(job):
        if what == "opened":
            yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}
        elif what == "grew":
            kind, key = _DELTAS[block.kind]
            yield _delta(block, {"type": kind, key: block.pieces[-1]})
        else:
            if block.kind == "reasoning":
                yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
            has_called |= block.kind == "call" and not block.is_broken
            yield {"type": "content_block_stop", "index": block.index}
    yield {"type": "message_delta", "delta": _ending(job, has_called=has_called), "usage": _usage(visit.usage())}
    yield {"type": "message_stop"}


async def messages(body: MessagesBody, visit: Visit) -> Response:
    (job,) = await visit.ask(body.conversation(), body.conversation_options(visit.served))
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": visit.served.name}
    if body.stream:
        return event_stream(_events(head, job, visit), Failure.for_anthropic)
    blocks = await whole_blocks(job)
    ending = _ending(job, has_called=any(block.kind == "call" for block in blocks))
    content = [_content(block, block.text) for block in blocks]
    return JSONResponse(head | ending | {"content": content, "usage": _usage(visit.usage())})


async def count_tokens(body: MessagesBody, visit: Visit) -> Response:
    """A prompt that is too long for the context is counted too: that is what clients ask for."""
    options: Any = body.conversation_options(visit.served)
    ids = await asyncio.to_thread(visit.served.model._encode, body.conversation(), options)
    return JSONResponse({"input_tokens": len(ids)})
