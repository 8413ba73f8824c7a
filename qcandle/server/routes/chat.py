"""OpenAI's /v1/chat/completions."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Response
from pydantic import Field

from qcandle.generation.logprobs import TokenLogprob
from qcandle.replies.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from qcandle.server.conversing import Conversing, whole_blocks
from qcandle.server.routes.choices import LEAST_LOGPROB, Choice, respond
from qcandle.server.schemas import Alternatives, Choices, ListOf
from qcandle.server.sending import Json
from qcandle.server.visit import Visit


class ChatBody(Conversing, Choices):
    messages: Annotated[ListOf[Json], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: ListOf[Json] | None = None
    tool_choice: str | Json | None = None


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _delta(event: Event) -> Json:
    match event:
        case Content(text):
            return {"content": text}
        case Reasoning(text):
            return {"reasoning_content": text}
        case CallStart(index, call_id, name):
            return {"tool_calls": [{"index": index} | _call(call_id, name, "")]}
        case CallArguments(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
    return {}


class ChatChoice(Choice):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    part_kind = "chat.completion.chunk"

    def _entry(self, token: int, logprob: float) -> Json:
        raw = list(self._tokenizer._piece(token, special=True))
        return {"token": self._text(token), "logprob": max(logprob, LEAST_LOGPROB), "bytes": raw}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json | None:
        content = [
            self._entry(e.token, e.logprob) | {"top_logprobs": [self._entry(*top) for top in e.top.items()]}
            for e in entries
        ]
        return None if self.answer.logprobs is None else {"content": content}

    def _part(self, delta: Json, entries: list[TokenLogprob], reason: str | None = None) -> Json:
        return {
            "index": self.index,
            "delta": delta,
            "logprobs": self._logprobs(entries) if entries else None,
            "finish_reason": reason,
        }

    def _finish_reason(self) -> str:
        reason = self.answer.finish_reason or "stop"
        has_called = any(isinstance(event, CallEnd) for event in self.answer.events)
        return "tool_calls" if has_called and reason == "stop" else reason

    async def parts(self) -> AsyncIterator[Json]:
        yield self._part({"role": "assistant", "content": ""}, [])
        async for step in self.job:
            first, *others = [delta for event in step.events if (delta := _delta(event))] or [{}]
            if first or step.logprobs:
                yield self._part(first or {"content": ""}, step.logprobs)
            for delta in others:
                yield self._part(delta, [])
        yield self._part({}, [], self._finish_reason())

    async def whole(self) -> Json:
        blocks = await whole_blocks(self.job)
        content, reasoning = ("".join(b.text for b in blocks if b.kind == kind) for kind in ("content", "reasoning"))
        message: Json = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls := [_call(block.call_id, block.name, block.text) for block in blocks if block.kind == "call"]:
            message |= {"content": content or None, "tool_calls": calls}
        logprobs = self._logprobs(self.answer.logprobs or [])
        return {"index": self.index, "message": message, "logprobs": logprobs, "finish_reason": self._finish_reason()}


async def chat(body: ChatBody, visit: Visit) -> Response:
    options = body.conversation_options(visit.served) | {
        "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
        "tools": body.tools,
        "tool_choice": body.tool_choice,
    }
    jobs = await visit.ask(body.messages, options, body.n or 1)
    tokenizer = visit.served.model.tokenizer
    return await respond([ChatChoice(index, job, tokenizer) for index, job in enumerate(jobs)], body, visit)
