"""A checkpoint's JSON files. A value that cannot be used is named by its file and key."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcandle.errors import FormatError
from qcandle.files.values import REQUIRED

_MAX_COUNT = 1 << 30
_MAX_NUMBER = 1e30
_CALLED = {bool: "true or false", str: "text", list: "a list", dict: "an object", int: "a whole number"}


def _parsed(path: Path, if_missing: Any) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else if_missing
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from None


@dataclass(frozen=True)
class Settings:
    """One JSON object. A null counts as a key that is not there."""

    values: dict[str, Any]
    place: str  # what goes before a key in a message

    @classmethod
    def read(cls, path: Path) -> "Settings":
        """Empty if there is no such file."""
        values = _parsed(path, {})
        if not isinstance(values, dict):
            raise FormatError(f"{path} must hold a JSON object")
        return cls(values, f"{path.name}: ")

    @classmethod
    def read_list(cls, path: Path) -> list["Settings"]:
        entries = _parsed(path, [])
        if not isinstance(entries, list) or not all(isinstance(values, dict) for values in entries):
            raise FormatError(f"{path} must hold a list of JSON objects")
        return [cls(values, f"{path.name}: ") for values in entries]

    def refusal(self, key: str, reason: str) -> FormatError:
        return FormatError(f"{self.place}{key} is {json.dumps(self.values.get(key))[:120]}, {reason}")

    def _checked(self, key: str, default: Any, is_right: bool, wanted: str) -> Any:
        if self.values.get(key) is None:
            if default is REQUIRED:
                raise FormatError(f"{self.place}{key} is missing")
            return default
        if not is_right:
            raise self.refusal(key, f"but must be {wanted}")
        return self.values[key]

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        return self._checked(key, default, type(self.values.get(key)) is kind, _CALLED[kind])

    def count(self, key: str, default: Any = REQUIRED, *, least: int = 1, most: int = _MAX_COUNT) -> Any:
        value = self.values.get(key)
        is_right = (type(value) is int or type(value) is float) and least <= value <= most and value % 1 == 0
        checked = self._checked(key, default, is_right, f"a whole number from {least} to {most}")
        return None if checked is None else int(checked)

    def number(self, key: str, default: Any = REQUIRED, *, above: float = 0) -> Any:
        value = self.values.get(key)
        is_right = (type(value) is int or type(value) is float) and above < value <= _MAX_NUMBER
        return self._checked(key, default, is_right, f"a number above {above:g}")

    def numbers(self, key: str, length: int) -> list[float]:
        values: list[float] = self.get(key, list)
        is_right = len(values) == length and all(type(v) in (int, float) and 0 < v <= _MAX_NUMBER for v in values)
        self._checked(key, REQUIRED, is_right, f"{length} numbers above 0")
        return values

    def ids(self, key: str) -> list[int]:
        value = self.values.get(key)
        ids = value if isinstance(value, list) else [] if value is None else [value]
        self._checked(key, None, all(type(token) is int for token in ids), "a token id or a list of them")
        return ids

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), f"{self.place}{key}.")

    def with_defaults(self, **defaults: Any) -> "Settings":
        missing = {key: value for key, value in defaults.items() if self.values.get(key) is None}
        return Settings(self.values | missing, self.place)

    def only(self, key: str, supported: Collection[Any]) -> None:
        """Refuse a setting that would change the result, and that a GGUF file cannot express."""
        if self.values.get(key) is not None and self.values[key] not in supported:
            offer = f"; qcandle can convert {', '.join(map(json.dumps, supported))}" if supported else ""
            raise self.refusal(key, f"which is not supported{offer}")
