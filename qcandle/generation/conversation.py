"""Messages and tools, put so that this model's template shows them all."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qcandle.errors import InputError
from qcandle.generation.history import (
    one_call_at_a_time,
    with_arguments,
    with_broken_calls_quoted,
    with_content_apart,
    with_results_from_user,
)
from qcandle.generation.tools import Tool
from qcandle.replies.known import HERMES
from qcandle.replies.learning import syntax_of
from qcandle.text.messages import Disguise, Message, for_template, joined, plain, without_system_messages
from qcandle.text.tokenizer import Tokenizer

_Turn = dict[str, Any]
_TOOLS = "You can call these functions:\n{}"
_HOW_TO_CALL = "To call a function, write:\n{}"
_EXAMPLE = ("function_name", {"argument": "value"})


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"tools and their arguments must be JSON: {error}") from None


def _with_system(turns: list[_Turn], text: str, **fields: str) -> list[_Turn]:
    if turns[0]["role"] != "system":
        turns = [{"role": "system", "content": ""}, *turns]
    return [turns[0] | {"content": joined(turns[0]["content"], text)} | fields, *turns[1:]]


class Conversation:
    """Rendered text holds stand-ins for the control tokens that messages spell, which `disguise` reveals."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any], tools: Sequence[Tool] = ()) -> None:
        self._tokenizer = tokenizer
        self._variables = {**variables, "tools": tools} if tools else variables
        self._tools = tools
        self._habits = tokenizer._habits
        self._own = syntax_of(tokenizer)
        self._marks = Disguise(tokenizer._controls)  # of calls that are written here, which do become tokens
        self.disguise = Disguise(tokenizer._controls)
        self.syntax = self._own
        if tools and not self._own.call_forms:
            self.syntax = replace(self._own, call_forms=(HERMES,))

    @property
    def knows_tools(self) -> bool:
        """Whether the model has its own way both to be shown tools and to call them."""
        return bool(self._own.call_forms) and (self._habits.takes_tools or self._habits.takes_tools_on_system_message)

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        turns = [
            self._with_reasoning_named(for_template(with_broken_calls_quoted(message))) for message in plain(messages)
        ]
        if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            turns = self._with_calls_shown(turns)
        if self._tools:
            turns = self._with_tools_shown(turns)
        if turns[0]["role"] == "system" and turns[-1]["role"] != "user" and self._habits.needs_a_question_last:
            turns = without_system_messages(turns)
        turns = self._habits.with_system_in_place(turns)
        variables = {"add_generation_prompt": add_generation_prompt, **self._variables}
        return self._marks.reveal(self._tokenizer._render_chat(turns, variables, self.disguise))

    def _with_reasoning_named(self, turn: _Turn) -> _Turn:
        reasoning = turn.get("reasoning_content", turn.get("reasoning"))
        if not isinstance(reasoning, str | None):
            raise InputError(f"a message's reasoning_content must be text, not a {type(reasoning).__name__}")
        key = self._own.reasoning_key
        if not (key and reasoning):
            return turn
        if "tool_calls" in turn and self._tokenizer._vocabulary.has_channels:  # which has room for only one of the two
            return turn | {key: joined(reasoning, turn["content"]), "content": ""}
        return {key: reasoning} | turn

    def _with_tools_shown(self, turns: list[_Turn]) -> list[_Turn]:
        how = "" if self.knows_tools else _HOW_TO_CALL.format(self._written([_EXAMPLE]))
        if self._habits.takes_tools:
            return _with_system(turns, how) if how else turns
        functions = [tool["function"] for tool in self._tools]
        if self._habits.takes_tools_on_system_message:
            return _with_system(turns, how, tools=_json(functions))
        return _with_system(turns, joined(_TOOLS.format("\n".join(map(_json, functions))), how))

    def _with_calls_shown(self, turns: list[_Turn]) -> list[_Turn]:
        if self._own.writes_calls:
            turns = one_call_at_a_time(turns) if self._own.call_forms[0].separator is None else turns
            return with_content_apart(turns) if self._habits.puts_content_after_results else turns
        if self._variables.get("tools") and not self._tools:  # the caller deals with the template, which may want text
            return [with_arguments(turn, _json) for turn in turns]
        turns = list(map(self._with_calls_as_content, turns))
        return turns if self.knows_tools and not self._habits.loses_tool_results else with_results_from_user(turns)

    def _with_calls_as_content(self, turn: _Turn) -> _Turn:
        if "tool_calls" not in turn:
            return turn
        calls = self.disguise.hide({"tool_calls": turn["tool_calls"]})["tool_calls"]
        text = self._written([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
        others = {key: value for key, value in turn.items() if key != "tool_calls"}
        return others | {"content": joined(turn["content"], text)}

    def _written(self, calls: list[tuple[str, Any]]) -> str:
        if not all(isinstance(arguments, Mapping) and _json(arguments) for _, arguments in calls):
            raise InputError("the arguments of each of tool_calls must be a JSON object")
        form, *_ = self.syntax.call_forms or (HERMES,)
        return self._marks.hide({"calls": form.written(calls)})["calls"]
