"""The parts of a reply as they are recognized, and the reply that they add up to."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

REASONING_FORMATS = ("auto", "deepseek", "none")  # as llama.cpp names them; the first two are the same


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A call's pieces join to one JSON object."""

    index: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    """A call that is cut off or broken never gets this. What the model wrote of it follows as `Content` instead."""

    index: int


Event = Reasoning | Content | CallStart | CallArguments | CallEnd


def joined_events(events: Iterable[Event]) -> list[Event]:
    """Pieces of text that follow one another become one."""
    joined: list[Event] = []
    for event in events:
        last = joined[-1] if joined else None
        if isinstance(last, Reasoning | Content | CallArguments) and isinstance(event, type(last)):
            joined[-1] = replace(last, text=last.text + event.text)
        else:
            joined.append(event)
    return joined


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # the finished ones, in OpenAI's form but with the arguments as a dictionary

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> "Reply":
        content = []
        reasoning = []
        calls = []
        begun: dict[int, tuple[CallStart, list[str]]] = {}
        for event in events:
            match event:
                case Content(text):
                    content.append(text)
                case Reasoning(text):
                    reasoning.append(text)
                case CallStart(index):
                    begun[index] = event, []
                case CallArguments(index, text):
                    begun[index][1].append(text)
                case CallEnd(index):
                    start, pieces = begun[index]
                    function = {"name": start.name, "arguments": json.loads("".join(pieces))}
                    calls.append({"id": start.id, "type": "function", "function": function})
        return cls("".join(content), "".join(reasoning), calls)
