"""`KEY=VALUE` on the command line."""

import json
from collections.abc import Mapping
from typing import Any

from typer import BadParameter

from qcandle.cli import console
from qcandle.errors import InputError


def pairs(assignments: list[str] | None, flag: str) -> list[tuple[str, str]]:
    parts = [assignment.partition("=") for assignment in assignments or []]
    for key, equals, _ in parts:
        if not (key and equals):
            raise BadParameter(f"{flag} takes KEY=VALUE, not {key + equals!r}")
    return [(key, text) for key, _, text in parts]


def parsed(text: str) -> Any:
    """JSON where it is that, and otherwise the text itself."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
    except RecursionError:
        raise InputError("a value on the command line is nested too deep") from None


def metadata_changes(
    metadata: Mapping[str, Any], assignments: list[str] | None, template: str | None
) -> dict[str, Any]:
    """A key that the file has keeps its type."""
    from qcandle.files.values import Kind, array, demanded_kind, element_kind, kind_of, number

    changes: dict[str, Any] = {}
    for key, text in pairs(assignments, "--set"):
        kind = kind_of(metadata[key]) if key in metadata else demanded_kind(key, metadata.get("general.architecture"))
        value = parsed(text)
        if kind is Kind.STRING and not (key not in metadata and isinstance(value, list)):
            value = text
        elif key in metadata and kind is not None:
            wanted = list if kind is Kind.ARRAY else (int, float) if kind.dtype.kind == "f" else int
            if not isinstance(value, wanted) or (kind is Kind.BOOL and value not in (0, 1)):
                raise InputError(f"{key} is {kind.name}, which {text!r} is not")
            value = array(value, element_kind(metadata[key])) if isinstance(value, list) else number(value, kind)
        changes[key] = value
    return changes | ({} if template is None else {"tokenizer.chat_template": console.read_text(template)})
