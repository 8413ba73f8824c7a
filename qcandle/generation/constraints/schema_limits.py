"""What llguidance does not limit: it follows references by recursion, and compares names and patterns in pairs."""

from collections.abc import Iterator, Mapping
from typing import Any

from qcandle.errors import InputError
from qcandle.text.nesting import check_nesting

MAX_VALUES = 200_000
MAX_REFERENCES = 2000
MAX_REQUIRED = 10_000
MAX_PATTERNS = 200
MAX_PATTERN_CHARACTERS = 20_000


def each_value(value: Any, scope: int = 0) -> Iterator[tuple[Any, int]]:
    """Each with the scope that a reference there is relative to."""
    if isinstance(value, Mapping) and isinstance(value.get("$id", value.get("id")), str):
        scope = id(value)
    yield value, scope
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from each_value(item, scope)


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"the JSON Schema has more than {limit} {what}")


def check_schema(schema: Mapping[str, Any]) -> None:
    check_nesting(schema, "the JSON Schema")
    targets = set()
    patterns = set[str]()
    for count, (part, scope) in enumerate(each_value(schema), 1):
        _check(count, MAX_VALUES, "values")
        if not isinstance(part, Mapping):
            continue
        if isinstance(target := part.get("$ref"), str):
            targets.add((scope, target))
        if isinstance(required := part.get("required"), list | tuple):
            _check(len(required), MAX_REQUIRED, "required names in one object")
        if isinstance(pattern := part.get("pattern"), str):
            patterns.add(pattern)
        if isinstance(by_pattern := part.get("patternProperties"), Mapping):
            patterns.update(map(str, by_pattern))
    _check(len(targets), MAX_REFERENCES, "different $refs")
    _check(len(patterns), MAX_PATTERNS, "different patterns")
    _check(sum(map(len, patterns)), MAX_PATTERN_CHARACTERS, "characters of patterns")
