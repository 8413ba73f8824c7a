"""What a chat template does with system messages and tools, found by rendering a mark and looking for it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qcandle.errors import QcandleError
from qcandle.once import built_once
from qcandle.text.messages import Message, with_one_system_message, without_system_messages

MARK = "27182818284590452353"  # digits survive any filter
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": "Because."}
_SYSTEM = {"role": "system", "content": "Be brief."}
_MARKED = {"content": MARK}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": f"f{MARK}", "description": "Does it.", "parameters": _PARAMETERS}}]


class Habits:
    """Each is found when it is first needed, so a plain conversation pays for none."""

    def __init__(self, render: Callable[[Sequence[Message], Mapping[str, Any]], str]) -> None:
        self._render = render

    def _rendered(self, *messages: Message, **variables: Any) -> str:
        try:
            return self._render(messages, variables)
        except QcandleError:
            return ""

    def _loses(self, *messages: Message) -> bool:
        """A template that fails on a plain question, for want of some variable, tells nothing."""
        return MARK not in self._rendered(*messages) and bool(self._rendered(_QUESTION))

    @built_once
    def _loses_first_system_message(self) -> bool:
        return self._loses(_SYSTEM | _MARKED, _QUESTION)

    @built_once
    def _loses_later_system_messages(self) -> bool:
        later = _SYSTEM | _MARKED
        return self._loses(_SYSTEM, later, _QUESTION) or self._loses(_QUESTION, _ANSWER, later, _QUESTION)

    @built_once
    def needs_a_question_last(self) -> bool:
        """Mistral Nemo's puts the system message into the last message, and only if that is the user's."""
        return self._loses(_SYSTEM | _MARKED, _QUESTION, _ANSWER)

    @built_once
    def puts_content_after_results(self) -> bool:
        """As Gemma 4's does with that of a message with calls, and it then ends the turn."""
        result = {"role": "tool", "tool_call_id": _CALL["id"], "name": "f", "content": "Done"}
        return (
            MARK in self._rendered(_QUESTION, _ANSWER | _MARKED | {"tool_calls": [_CALL]}, result).partition("Done")[2]
        )

    @built_once
    def loses_tool_results(self) -> bool:
        return self._loses(_QUESTION, _ANSWER, {"role": "tool", "content": MARK})

    @built_once
    def takes_tools(self) -> bool:
        return MARK in self._rendered(_QUESTION, tools=_TOOLS)

    @built_once
    def takes_tools_on_system_message(self) -> bool:
        """As Phi-4-mini's does, in JSON."""
        return MARK in self._rendered(_SYSTEM | {"tools": json.dumps(_TOOLS)}, _QUESTION)

    def is_switched_by(self, names: Sequence[str]) -> bool:
        on, off = (self._rendered(_QUESTION, **dict.fromkeys(names, value)) for value in (True, False))
        return on != off

    def with_system_in_place(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A system message that the template would refuse or drop is moved to where it is read."""
        places = [index for index, message in enumerate(messages) if message["role"] == "system"]
        if places and self._loses_first_system_message:
            return without_system_messages(messages)
        if places and places[-1] > 0 and self._loses_later_system_messages:
            return with_one_system_message(messages)
        return messages
