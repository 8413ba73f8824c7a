"""Earlier calls and their results, in the arrangements that some templates need."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any

Turn = dict[str, Any]
_RESULT = "<tool_response>\n{}\n</tool_response>"


def with_arguments(turn: Turn, change: Callable[[Any], Any]) -> Turn:
    if not turn.get("tool_calls"):
        return turn
    functions = [
        {**call["function"], "arguments": change(call["function"]["arguments"])} for call in turn["tool_calls"]
    ]
    return turn | {
        "tool_calls": [{**call, "function": new} for call, new in zip(turn["tool_calls"], functions, strict=True)]
    }


def _quoted_if_broken(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        return {"invalid_json": arguments}


def with_broken_calls_quoted(turn: Turn) -> Turn:
    """A stream cannot take back a call that then breaks off, and clients send it again with the rest."""
    with suppress(KeyError, TypeError, RecursionError):  # it has a worse fault, which is named later
        return with_arguments(turn, _quoted_if_broken)
    return turn


def with_results_from_user(turns: list[Turn]) -> list[Turn]:
    """Results that follow one another, and what the user adds to them, are one turn: roles may have to alternate."""
    merged = []
    for _, group in groupby(turns, lambda turn: turn["role"] in ("tool", "user")):
        run = list(group)
        if any(turn["role"] == "tool" for turn in run):
            texts = [_RESULT.format(turn["content"]) if turn["role"] == "tool" else turn["content"] for turn in run]
            run = [{"role": "user", "content": "\n".join(texts)}]
        merged += run
    return merged


def one_call_at_a_time(turns: list[Turn]) -> list[Turn]:
    """Each further call of a message follows the result of the one before."""
    arranged = []
    waiting: list[Any] = []
    for turn in turns:
        if turn["role"] == "tool" and waiting:
            arranged += [turn, {"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]}]
        elif "tool_calls" in turn:
            first, *waiting = turn["tool_calls"]
            arranged.append(turn | {"tool_calls": [first]})
        else:
            arranged.append(turn)
    return turns if waiting else arranged


def with_content_apart(turns: list[Turn]) -> list[Turn]:
    """What a message says beside its calls becomes a message before it."""
    arranged = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            arranged += [{"role": "assistant", "content": turn["content"]}, turn | {"content": ""}]
        else:
            arranged.append(turn)
    return arranged
