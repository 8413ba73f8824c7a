"""The tools that an answer may call, from the options in OpenAI's form."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qcandle.errors import InputError
from qcandle.generation.options import Options
from qcandle.text.nesting import check_nesting

Tool = dict[str, Any]


@dataclass(frozen=True)
class Tools:
    shown: list[Tool] = field(default_factory=list)  # in the prompt
    allowed: list[Tool] = field(default_factory=list)
    is_forced: bool = False
    is_parallel: bool = True
    is_described: bool = False  # in the system message, for want of a place in the template

    @classmethod
    def from_options(cls, options: Options) -> "Tools":
        tools = checked_tools(options.get("tools") or [])
        choice = options.get("tool_choice")
        parallel = options.get("parallel_tool_calls")
        if not isinstance(parallel, bool | None):
            raise InputError(f"parallel_tool_calls is True or False, not {reprlib.repr(parallel)}")
        if choice == "none":
            return cls()
        if choice in (None, "auto"):
            return cls(tools, tools, is_parallel=parallel is not False)
        if not tools:
            raise InputError("tool_choice asks for a call, but there are no tools")
        if choice == "required":
            return cls(tools, tools, is_forced=True, is_parallel=parallel is not False)
        name = _chosen_name(choice)
        chosen = [tool for tool in tools if tool["function"]["name"] == name]
        if not chosen:
            raise InputError(f"tool_choice asks for {reprlib.repr(name)}, which is not among the tools")
        return cls(tools, chosen, is_forced=True, is_parallel=False)

    @property
    def schemas(self) -> dict[str, Mapping[str, Any]]:
        """Of the arguments of those that are allowed, by name."""
        return {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.allowed}

    @property
    def are_enforced(self) -> bool:
        return self.is_forced or self.is_described or any(tool["function"].get("strict") for tool in self.allowed)


def _chosen_name(choice: Any) -> str:
    match choice:
        case str(name) | {"function": {"name": str(name)}}:
            return name
    raise InputError(f'tool_choice is "auto", "none", "required" or a function\'s name, not {reprlib.repr(choice)}')


def checked_tools(tools: Any) -> list[Tool]:
    """Copies, each with a description and parameters, since many templates fail without."""
    if not isinstance(tools, Sequence) or isinstance(tools, str):
        raise InputError(f"tools is a list, not a {type(tools).__name__}")
    check_nesting(tools, "tools")
    try:
        json.dumps(tools, allow_nan=False, default=dict)
    except (TypeError, ValueError) as error:
        raise InputError(f"tools must be JSON: {error}") from None
    by_name = {}
    for function in map(_function, tools):
        if function["name"] in by_name:
            raise InputError(f"two tools are named {reprlib.repr(function['name'])}")
        by_name[function["name"]] = {"type": "function", "function": function}
    return list(by_name.values())


def _function(tool: Any) -> dict[str, Any]:
    match tool:
        case {"function": {"name": str(name)} as given} if name and tool.get("type", "function") == "function":
            function = {key: value for key, value in given.items() if value is not None}
        case _:
            form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise InputError(f"a tool is {form}, not {reprlib.repr(tool)}")
    description = function.get("description", "")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(description, str) or not isinstance(parameters, Mapping):
        raise InputError(f"the tool {reprlib.repr(name)} needs text as its description and a JSON Schema as parameters")
    return function | {"description": description, "parameters": parameters}
