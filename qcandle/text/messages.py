"""A conversation on its way into a template."""

import json
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from qcandle.errors import InputError
from qcandle.text.nesting import check_nesting

Message = Mapping[str, Any]

_ANALYSIS = "<|channel|>analysis<|message|>"
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_FINAL = "<|channel|>final<|message|>"


def _text(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise InputError(f"a message's content must be text, not {reprlib.repr(part)}")
    return text


def plain(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Checked copies, each with one string as its content."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise InputError('a conversation is a list of one or more {"role": ..., "content": ...} messages')
    copies = []
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f'a message needs a "role": {reprlib.repr(message)}')
        content = message.get("content")
        if content is None and (message.get("tool_calls") or message.get("reasoning_content")):
            content = ""
        parts = content if isinstance(content, list | tuple) else [content]
        copies.append({**message, "content": "\n".join(map(_text, parts))})
    return copies


def for_template(message: Message) -> dict[str, Any]:
    """From OpenAI's form. Templates want a call's arguments as an object, ask whether a field is there and not whether
    it is null, and know no developer."""
    fields = {key: value for key, value in message.items() if value is not None}
    if calls := fields.pop("tool_calls", None):
        check_nesting(calls, "tool_calls")
        try:
            fields["tool_calls"] = list(map(_with_parsed_arguments, calls))
        except (AttributeError, TypeError, KeyError, ValueError, RecursionError):
            raise InputError("each of tool_calls needs a function, with a name and JSON arguments") from None
    return fields | {"role": "system"} if fields.get("role") == "developer" else fields


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function", call)  # transformers allows a call to be flat
    if not isinstance(function["name"], str):
        raise TypeError
    if not isinstance(function["arguments"], str):
        return {**call, "function": function}
    return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_one_system_message(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those that open the conversation become one, and later ones go into the user's turns."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    first = [opening[0] | {"content": joined(*(message["content"] for message in opening))}] if opening else []
    return first + without_system_messages(messages[len(opening) :])


def without_system_messages(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each becomes part of the user's turn that it stands beside, or else a turn of the user's."""
    turns: list[dict[str, Any]] = []
    for is_asking, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        if is_asking and any(message["role"] == "system" for message in run):
            run = [run[-1] | {"role": "user", "content": joined(*(message["content"] for message in run))}]
        turns += run
    return turns


def with_channels_apart(message: dict[str, Any]) -> dict[str, Any]:
    """An answer as gpt-oss wrote it, in the two fields that its template asks for."""
    if message["role"] != "assistant" or not message["content"].startswith((_ANALYSIS, _FINAL)):
        return message
    before, _, content = message["content"].partition(_FINAL)
    thinking = before.removeprefix(_ANALYSIS).removesuffix(_NEXT_MESSAGE)
    return message | {"content": content} | ({"thinking": thinking} if thinking else {})


class Disguise:
    """Carries control tokens' text through a template as stand-ins, so that it comes out as text, not as tokens."""

    def __init__(self, controls: re.Pattern[str]) -> None:
        self._controls = controls
        self._mark = f"{int.from_bytes(os.urandom(12))}"  # digits survive any filter
        self._hidden: list[str] = []

    def hide(self, variables: Mapping[str, Any]) -> Any:
        for name, value in variables.items():
            check_nesting(value, f"the chat template's {name!r}")
        return self._hide(variables)

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._controls.sub(self._stand_in, value)
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list | tuple) else value

    def _stand_in(self, found: re.Match[str]) -> str:
        """The same each time, so that two renderings can be compared."""
        if found[0] not in self._hidden:
            self._hidden.append(found[0])
        return f"{self._mark}{self._hidden.index(found[0]):09}"

    def reveal(self, text: str) -> str:
        return (
            re.sub(rf"{self._mark}(\d{{9}})", lambda found: self._hidden[int(found[1])], text) if self._hidden else text
        )
