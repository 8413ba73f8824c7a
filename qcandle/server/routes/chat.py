"""OpenAI's /v1/chat/completions."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from qcandle.generation.logprobs import TokenLogprob
from qcandle.generation.stopping import StopFilter
from qcandle.server import tools
from qcandle.server.routes.choices import LEAST_LOGPROB, Choice, respond
from qcandle.server.schemas import Alternatives, Choices, ListOf
from qcandle.server.sending import Json
from qcandle.server.tools import Function, Tool
from qcandle.server.visit import Visit
from qcandle.text.messages import for_template


class ChatBody(Choices):
    needs = "chat"

    messages: Annotated[ListOf[dict[str, Any]], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: ListOf[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None


class ChatChoice(Choice):
    """While `functions` are on offer, text that may begin a call is held back until the end."""

    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    part_kind = "chat.completion.chunk"
    functions: dict[str, Function]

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

    def _message(self) -> tuple[Json, str]:
        done = self.answer.completion()
        calls = list[Json]()
        if self.functions:
            shown = b"".join(self._tokenizer._piece(token, special=True) for token in done.tokens)
            before, calls = tools.parse(shown.decode("utf-8", "replace"), self.functions)
        reason = self.answer.finish_reason or "stop"
        if calls:
            return {
                "role": "assistant",
                "content": before or None,
                "tool_calls": calls,
            }, "tool_calls" if reason == "stop" else reason
        return {"role": "assistant", "content": done.text}, reason

    async def parts(self) -> AsyncIterator[Json]:
        yield self._part({"role": "assistant", "content": ""}, [])
        controls = set(self._tokenizer._vocabulary.controls.values())
        before_calls = StopFilter(tools.OPENINGS if self.functions else ())
        sent = ""
        async for piece, entries in self._pieces():
            tokens = self.answer.tokens if self.functions else []
            is_held = before_calls.has_stopped or not controls.isdisjoint(tokens[:])
            if (text := "" if is_held else before_calls.add(piece)) or entries:
                sent += text
                yield self._part({"content": text}, entries)
        message, reason = self._message()
        calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", []))]
        rest = (message["content"] or "")[len(sent.lstrip() if calls else sent) :]
        if rest or calls:
            yield self._part({"content": rest, "tool_calls": calls or None}, [])
        yield self._part({}, [], reason)

    async def whole(self) -> Json:
        async for _ in self.job:
            pass
        message, reason = self._message()
        logprobs = self._logprobs(self.answer.logprobs or [])
        return {"index": self.index, "message": message, "logprobs": logprobs, "finish_reason": reason}


async def chat(body: ChatBody, visit: Visit) -> Response:
    tokenizer = visit.served.model.tokenizer
    functions = tools.offered(body, tokenizer._tool_template or tokenizer.chat_template or "")
    variables = dict(body.chat_template_kwargs or {})
    if functions:
        variables["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools or []]
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    options = body.options(tokenizer) | {"logprobs": logprobs, "template_variables": variables}
    options |= {"json_schema": tools.call_schema(functions)} if tools.is_forced(body) else {}
    jobs = await visit.ask(list(map(for_template, body.messages)), options, body.n or 1)
    choices = [ChatChoice(index, job, tokenizer) for index, job in enumerate(jobs)]
    for choice in choices:
        choice.functions = functions
    return await respond(choices, body, visit)
