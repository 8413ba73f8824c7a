"""Tool calls, as the families write them: JSON objects, `name[ARGS]{...}`, `<function=...>` or Python calls."""

import ast
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from qcandle.errors import InputError

_MARKER = re.compile(r"<\|?(tool_call|python_tag)\w*\|?>|\[TOOL_CALLS\]|```(json|tool_code)")
OPENINGS = ("<tool_call", "<function=", "<|", "[TOOL_CALLS]", "```", "{")  # text from one of these on may be a call
_Call = tuple[int, str, Any]  # where it starts, the function, its arguments


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


def offered(body: Any, template: str) -> dict[str, Function]:
    """The functions that the answer may call."""
    functions = {tool.function.name: tool.function for tool in body.tools or []}
    if isinstance(body.tool_choice, Tool):
        functions = {name: function for name, function in functions.items() if name == body.tool_choice.function.name}
    if not functions and is_forced(body):
        raise InputError("tool_choice asks for a function that is not among the tools")
    if functions and body.tool_choice != "none" and "tools" not in template:
        raise InputError("this model's chat template has no place for tools")
    return {} if body.tool_choice == "none" else functions


def is_forced(body: Any) -> bool:
    return body.tool_choice not in (None, "none", "auto")


def call_schema(functions: dict[str, Function]) -> dict[str, Any]:
    """Of one call to any of them."""
    definitions = {}
    choices = []
    for index, (name, function) in enumerate(functions.items()):
        parameters = {"type": "object", **(function.parameters or {"additionalProperties": False})}
        # Each schema refers to its own parts from its own root, which is now further down.
        definitions[f"f{index}"] = json.loads(
            json.dumps(parameters).replace('"$ref": "#', f'"$ref": "#/$defs/f{index}')
        )
        fields = {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/f{index}"}}
        choices.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    return {"anyOf": choices, "$defs": definitions}


def _may_be_text(schema: Any) -> bool:
    options = [schema, *schema.get("anyOf", []), *schema.get("oneOf", [])]
    return any("string" in option.get("type", "") for option in options)


def _json_calls(text: str, functions: dict[str, Function]) -> Iterator[_Call]:
    end = 0
    for opening in re.finditer(r"(?:(?<![\w.-])([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\])?(\{)", text):
        with suppress(ValueError, RecursionError):
            if opening.start() >= end:
                found, end = json.JSONDecoder().raw_decode(text, opening.start(2))
                arguments = found if opening[1] else found.get("arguments", found.get("parameters"))
                yield opening.start(), str(opening[1] or found.get("name")), arguments


def _tagged_calls(text: str, functions: dict[str, Function]) -> Iterator[_Call]:
    for call in re.finditer(r"<function=([^>]+)>(.*?)</function>", text, re.DOTALL):
        declared = (functions[call[1]].parameters or {}).get("properties") if call[1] in functions else None
        arguments = dict(re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", call[2], re.DOTALL))
        for key, value in arguments.items():
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                arguments[key] = value if _may_be_text(declared[key]) else json.loads(value)  # type: ignore[index]
        yield call.start(), call[1], arguments


def _python_calls(text: str, functions: dict[str, Function]) -> Iterator[_Call]:
    for listed in re.finditer(r"<\|tool_call_start\|>(.*?)<\|tool_call_end\|>", text, re.DOTALL):
        with suppress(SyntaxError, ValueError, AttributeError, TypeError, RecursionError):
            for call in ast.parse(listed[1].strip(), mode="eval").body.elts:  # type: ignore[attr-defined]
                yield listed.start(), call.func.id, {key.arg: ast.literal_eval(key.value) for key in call.keywords}


def parse(text: str, functions: dict[str, Function]) -> tuple[str, list[dict[str, Any]]]:
    """(what comes before the first call, the calls in OpenAI's form). `text` shows its control tokens."""
    start = text.rfind("</think>") + 1  # a call that is only considered is not made
    for find in (_tagged_calls, _python_calls, _json_calls):
        found = [call for call in find(text[start:], functions) if call[1] in functions and isinstance(call[2], dict)]
        if found:
            calls = [
                {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, default=str)}
                for _, name, arguments in found
            ]
            before = _MARKER.split(text[: start + found[0][0]])[0].strip()
            # Mistral's templates insist on ids of nine characters.
            return before, [{"id": os.urandom(5).hex()[:9], "type": "function", "function": call} for call in calls]
    return text, []
