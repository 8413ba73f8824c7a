"""JSON Schemas as programs write them, put so that llguidance can enforce them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from qcandle.errors import InputError
from qcandle.generation.constraints.schema_limits import check_schema, each_value
from qcandle.replies.schemas import Schema, options, properties

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # or a model may pad for ever
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_IN_PLACE = ("items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf")
_OPENING = ("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties")
_COMPOSING = ("$ref", "anyOf", "oneOf", "allOf")


def _each_part(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    if isinstance(schema, list | tuple):
        return [_each_part(item, change) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    changed = dict(schema)
    for key, value in schema.items():
        if key in _IN_PLACE:
            changed[key] = _each_part(value, change)
        elif key in _BY_NAME and isinstance(value, Mapping):
            changed[key] = {name: _each_part(part, change) for name, part in value.items()}
    return change(changed)


def _with_names_as_properties(part: Schema, root: Mapping[str, Any]) -> Schema:
    """A record of zod's, or a dictionary of pydantic's with typed keys."""
    if "propertyNames" not in part or properties(part) or "patternProperties" in part:
        return part
    names = [name for name in options(part["propertyNames"], root) if name["type"] == "string"]
    values = part.get("additionalProperties", {})
    rest = {key: value for key, value in part.items() if key != "propertyNames"}
    if all("const" in name for name in names):
        return rest | {"properties": {name["const"]: values for name in names}, "additionalProperties": False}
    (name, *others) = names
    limits = name.keys() - {"type", "title", "description"} - (set() if name.get("format") in _FORMATS else {"format"})
    if not others and limits == {"pattern"}:
        return rest | {"patternProperties": {name["pattern"]: values}, "additionalProperties": False}
    return part if others or limits else rest


def _without_remarks(part: Schema) -> Schema:
    """A format that is not known, such as pydantic's "path", only describes."""
    return {
        key: value
        for key, value in part.items()
        if not (key == "format" and value not in _FORMATS) and not (key == "uniqueItems" and value is False)
    }


def _prepared(schema: Mapping[str, Any], settings: Mapping[str, Any]) -> Schema:
    if not isinstance(schema, Mapping):
        raise InputError(f"a JSON Schema is a dictionary, not a {type(schema).__name__}")
    check_schema(schema)
    plain: Schema = _each_part(schema, lambda part: _without_remarks(_with_names_as_properties(part, schema)))
    return plain | {"x-guidance": {**settings, **schema.get("x-guidance", {})}}


def answer_schema(schema: Mapping[str, Any]) -> Schema:
    return _prepared(schema, _LAYOUT)


def _closed(part: Schema) -> Schema:
    named = properties(part)
    is_complete = all(name in named for name in part.get("required") or ())
    if named and is_complete and part.keys().isdisjoint((*_OPENING, *_COMPOSING)):
        return part | {"additionalProperties": False}
    return part


def _enforceable(part: Schema) -> Schema:
    """Without a pattern that looks around or back, as zod's for an address does, or an old draft's `required: true`."""
    dropped = {
        "pattern": bool(_IRREGULAR.search(str(part.get("pattern")))),
        "required": isinstance(part.get("required"), bool),
    }
    return {key: value for key, value in part.items() if not dropped.get(key)}


def arguments_schema(parameters: Mapping[str, Any]) -> Schema:
    """A tool gets only the arguments that it names, unless it asks for more.

    What no grammar can say, such as that a set's items differ, is left to the tool: its client cannot change it.
    """
    schema = {"type": "object"} | _each_part(_prepared(parameters, _LAYOUT | {"lenient": True}), _enforceable)
    if not (properties(schema) or schema.get("required")) and schema.keys().isdisjoint((*_OPENING, *_COMPOSING)):
        return schema | {"additionalProperties": False}
    if _has_intersection(schema):  # each side would forbid the other's properties
        return _closed(schema)
    closed: Schema = _each_part(schema, _closed)
    return closed


def _has_intersection(schema: Schema) -> bool:
    parts = (part for part, _ in each_value(schema) if isinstance(part, dict))
    return any(
        len(part.get("allOf") or ()) > 1 or (properties(part) and not part.keys().isdisjoint(_COMPOSING))
        for part in parts
    )


def _moved(schema: Mapping[str, Any]) -> Schema:
    def move(part: Schema) -> Schema:
        reference = part.get("$ref")
        is_local = isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))
        return part | {"$ref": f"#/$defs/root{part['$ref'][1:]}"} if is_local else part

    moved: Schema = _each_part(schema, move)
    return {key: value for key, value in moved.items() if key not in ("$id", "$schema", "x-guidance")}


def referring_to(root: Schema, schema: Mapping[str, Any]) -> Schema:
    """The schema as one that stands alone, where its references lead into `root`."""
    return _moved(schema) | {"$defs": {"root": _moved(root)}, "x-guidance": root["x-guidance"]}
