"""How deep a caller's data may go. Python's own limit would end in a traceback, and Rust's stack in a crash."""

from collections.abc import Mapping
from typing import Any

from qcandle.errors import InputError

MAX_DEPTH = 100


def check_nesting(value: Any, what: str, depth: int = 1) -> None:
    if not isinstance(value, list | tuple | Mapping):
        return
    if depth > MAX_DEPTH:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep")
    for item in value.values() if isinstance(value, Mapping) else value:
        check_nesting(item, what, depth + 1)
