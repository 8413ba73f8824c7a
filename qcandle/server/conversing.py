"""What the three APIs for conversations share: the settings of a request, and its reply as a row of blocks."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, Field

from qcandle.generation.effort import SWITCHES
from qcandle.replies.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from qcandle.server.engine import Job
from qcandle.server.schemas import Generation, TokenLimit
from qcandle.server.sending import Json
from qcandle.server.served import ServedModel

_BUDGET_NAMES = ("max_reasoning_tokens", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")


class ReasoningSettings(BaseModel):
    """Of the Responses API, and OpenRouter's."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: TokenLimit | None = None
    exclude: Literal[False] | None = None


class Conversing(Generation):
    needs = "chat"

    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningSettings | None = None
    reasoning_effort: str | None = None
    reasoning_format: str | None = None
    max_reasoning_tokens: TokenLimit | None = Field(None, validation_alias=AliasChoices(*_BUDGET_NAMES))

    def conversation_options(self, served: ServedModel) -> dict[str, Any]:
        reasoning = self.reasoning or ReasoningSettings()
        effort = self.reasoning_effort or reasoning.effort or ("none" if reasoning.enabled is False else None)
        variables = dict(self.chat_template_kwargs or {})
        if reasoning.enabled and effort is None:
            variables = dict.fromkeys(SWITCHES, True) | variables
        if self.add_generation_prompt is False and not self.continue_final_message:
            variables["add_generation_prompt"] = False
        budget = reasoning.max_tokens if self.max_reasoning_tokens is None else self.max_reasoning_tokens
        return self.options(served.model.tokenizer) | {
            "template_variables": variables,
            "continue_final_message": self.continue_final_message,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": None if effort == "default" else effort,
            "reasoning_format": self.reasoning_format or served.settings.reasoning_format,
            "max_reasoning_tokens": budget,
        }


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": function}


class History:
    """Messages in the library's form, from APIs that give the parts of a turn one by one."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._names: dict[str, str] = {}  # of functions, by the id of a call

    def add(self, role: str, content: Any) -> None:
        if role != "assistant":
            self.messages.append({"role": role, "content": content})
        else:
            self._answer()["content"] += content if isinstance(content, list) else [content]

    def add_thought(self, text: str) -> None:
        answer = self._answer()
        answer["reasoning_content"] = answer.get("reasoning_content", "") + text

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        self._names[call_id] = name
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._answer().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, content: Any) -> None:
        result = {"role": "tool", "tool_call_id": call_id, "name": self._names.get(call_id), "content": content}
        self.messages.append(result)

    def _answer(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


@dataclass
class Block:
    kind: Literal["reasoning", "content", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_broken: bool = False  # a call that did not come to its end

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    what: Literal["opened", "grew", "closed"]
    block: Block


class _Blocks:
    def __init__(self) -> None:
        self._count = 0
        self._open: Block | None = None

    def close(self) -> list[Change]:
        closed, self._open = self._open, None
        return [Change("closed", closed)] if closed else []

    def _begin(self, kind: Literal["reasoning", "content", "call"], **call: Any) -> list[Change]:
        closed = self.close()
        self._open = Block(kind, self._count, **call)
        self._count += 1
        return [*closed, Change("opened", self._open)]

    def after(self, event: Event) -> list[Change]:
        changes = []
        match event:
            case CallStart(_, call_id, name):
                return self._begin("call", call_id=call_id, name=name, is_broken=True)
            case CallEnd():
                assert self._open
                self._open.is_broken = False
                return self.close()
            case Reasoning() if not self._open or self._open.kind != "reasoning":
                changes = self._begin("reasoning")
            case Content() if not self._open or self._open.kind != "content":
                changes = self._begin("content")
        assert self._open
        assert isinstance(event, Reasoning | Content | CallArguments)
        self._open.pieces.append(event.text)
        return [*changes, Change("grew", self._open)]


async def changes(job: Job) -> AsyncIterator[Change]:
    """One block is open at a time, and what it grew by is its last piece."""
    blocks = _Blocks()
    async for step in job:
        for event in step.events:
            for change in blocks.after(event):
                yield change
    for change in blocks.close():
        yield change


async def whole_blocks(job: Job) -> list[Block]:
    """The text of a broken call is in the content that follows it."""
    return [block async for what, block in changes(job) if what == "closed" and not block.is_broken]
