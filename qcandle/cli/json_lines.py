"""Reading JSON Lines."""

import json
from pathlib import Path
from typing import Any

from qcandle.errors import InputError, access_error
from qcandle.text.nesting import check_nesting


def read_lines(path: Path) -> dict[int, bytes]:
    """Those that are not blank, by number. They stay bytes, so that one bad line spoils only itself."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise access_error("read", path, error) from None
    if lines and b"\0" in lines[0][:4]:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    return {number: line for number, line in enumerate(lines, 1) if line.strip()}


def _not_json(name: str) -> None:
    raise ValueError(f"{name} is no JSON number")


def parsed(line: bytes, fields: str) -> dict[str, Any]:
    try:
        entry = json.loads(line.decode("utf-8-sig"), parse_constant=_not_json)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the line is not valid JSON in UTF-8: {error}") from None
    if not isinstance(entry, dict):
        raise InputError(f"a line must be an object with {fields}")
    check_nesting(entry, "the line")
    return entry
