"""What a tool's JSON Schema says of an argument. Schemas come from clients, so any part may be missing or wrong."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", type(None): "null"}
_ALL_KINDS = (*_KINDS.values(), "object")
_MOST_STEPS = 2000  # references may form a loop


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "object")


def _target(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        steps = {str(index): item for index, item in enumerate(root)} if isinstance(root, list) else root
        root = steps.get(key) if isinstance(steps, Mapping) else None
    return root


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key)
    return list(value) if isinstance(value, list | tuple) else []


def properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def _merged(outer: Mapping[str, Any], inner: Any) -> Schema:
    if not isinstance(inner, Mapping):
        return dict(outer)
    both = {
        "properties": {**properties(inner), **properties(outer)},
        "required": _listed(inner, "required") + _listed(outer, "required"),
        "allOf": _listed(inner, "allOf") + _listed(outer, "allOf"),
    }
    return {**inner, **outer} | {key: value for key, value in both.items() if value}


def _without(schema: Mapping[str, Any], key: str) -> Schema:
    return {name: value for name, value in schema.items() if name != key}


def _of_one_type(schema: Schema) -> Iterator[Schema]:
    if "const" in schema or "enum" in schema:
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        yield from ({"type": kind_of(value), "const": value} for value in values)
    else:
        declared = _listed(schema, "type") or [schema.get("type")]
        kinds = [kind for kind in _ALL_KINDS if kind in declared] or _ALL_KINDS
        yield from (schema | {"type": kind} for kind in kinds)


def _resolved(schema: Any, root: Mapping[str, Any]) -> Iterator[Schema | None]:
    """None for a step that gives no result yet."""
    pending = [_merged({}, schema)]
    while pending:
        part = pending.pop()
        union = "anyOf" if _listed(part, "anyOf") else "oneOf"
        if isinstance(reference := part.get("$ref"), str):
            pending.append(_merged(_without(part, "$ref"), _target(reference, root)))
        elif members := _listed(part, union):
            pending += [_merged(_without(part, union), member) for member in reversed(members)]
        elif members := _listed(part, "allOf"):
            others = {"allOf": members[1:]} if members[1:] else {}
            pending.append(_merged(_without(part, "allOf") | others, members[0]))
        else:
            yield part
            continue
        yield None


def options(schema: Any, root: Mapping[str, Any]) -> list[Schema]:
    """The alternatives that it allows, through references and unions. Each has one `type`, and perhaps a `const`."""
    parts = [part for part in islice(_resolved(schema, root), _MOST_STEPS) if part is not None]
    return [option for part in parts or [{}] for option in _of_one_type(part)]


def is_patterned(option: Schema) -> bool:
    """A grammar can hold such a string to its pattern only as JSON, so between tags it may come in quotes."""
    return option["type"] == "string" and ("pattern" in option or "format" in option)
