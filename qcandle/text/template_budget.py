"""What one rendering of a chat template may spend: time, the size of a value, and memory in all."""

import sys
import time
from collections.abc import Iterable, Mapping, MappingView
from itertools import chain
from types import MethodType
from typing import Any, NamedTuple

from jinja2.exceptions import SecurityError

from qcandle.text.nesting import MAX_DEPTH

MAX_SECONDS = 5
FREE_CHARACTERS = 1 << 21  # the largest value of a template that was given nothing
GROWTH = 16  # and for each character that it was given
MAX_CHARACTERS = 1 << 27
MAX_BITS = 4096
ITEM = 16  # characters that each item of a list counts as, beside its own
_VALUES_HELD = 8  # of the largest size, at once
_RECORD_BYTES = 200  # of our own, for each value
_SHORT_TEXT = 32  # characters, below which a string is not worth a record
_CONTAINERS = (list, tuple, dict, set, frozenset, MappingView, MethodType)


class Extent(NamedTuple):
    size: int  # about the length of its text, so a part counts each time that it appears
    depth: int


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, MethodType):  # which shows its object when it is printed
        return [value.__self__]
    return chain(value, value.values()) if isinstance(value, dict) else value


class Budget:
    """Since no value is large, an operation that is linear in its operands is quick, and can be checked afterwards."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._deadline = time.monotonic() + MAX_SECONDS
        self._values: dict[int, Any] = {}  # by id, which holding them keeps from being used again
        self._extents: dict[int, Extent] = {}
        self._bytes = 0
        self._written = 0
        self._largest = min(MAX_CHARACTERS, FREE_CHARACTERS + GROWTH * self.size(list(variables.values())))
        self._next_sweep = self._bytes + FREE_CHARACTERS

    def check_clock(self) -> None:
        if time.monotonic() > self._deadline:
            raise SecurityError(f"it ran for more than {MAX_SECONDS} seconds")

    def check_size(self, size: int, what: str) -> None:
        if size > self._largest:
            raise SecurityError(f"{what} could take more than {self._largest} characters")

    def size(self, value: Any) -> int:
        return self._extent(value).size

    def _extent(self, value: Any) -> Extent:
        if isinstance(value, str | bytes):
            return Extent(len(value), 0)
        if known := self._extents.get(id(value)):
            return known
        if isinstance(value, int):
            return Extent(value.bit_length() // 3, 0)
        if isinstance(value, range):
            return Extent(len(value) * (ITEM + self.size(abs(value.start) + abs(value.stop))), 1)
        if not isinstance(value, _CONTAINERS):
            return Extent(0, 0)
        extent = self._extent_of_all(_parts(value))
        self._hold(value)
        self._extents[id(value)] = extent
        return extent

    def _extent_of_all(self, parts: Iterable[Any]) -> Extent:
        size = 0
        depth = 0
        for part in parts:
            if isinstance(part, str | bytes) and len(part) >= _SHORT_TEXT:  # such as those that `split` has just made
                self._hold(part)
            extent = self._extent(part)
            size += ITEM + extent.size
            depth = max(depth, extent.depth)
        return Extent(size, depth + 1)

    def admit(self, value: Any, made_from: Iterable[Any] | None = None) -> Any:
        """Account for a value that the template has made. An iterator is as large as what it is `made_from`."""
        if isinstance(value, int) and value.bit_length() > MAX_BITS:
            raise SecurityError(f"it made a number of more than {MAX_BITS} bits")
        if made_from is not None:
            self._extents[id(value)] = self._extent_of_all(made_from)
        extent = self._extent(value)
        self.check_size(extent.size, "a value")
        if extent.depth > 2 * MAX_DEPTH:
            raise SecurityError(f"it nested a value more than {2 * MAX_DEPTH} deep")
        return self.admit_unmeasured(value)

    def admit_unmeasured(self, value: Any) -> Any:
        """Enough for a slice, which is no larger than its whole. Some templates take one at every message."""
        self.check_clock()
        self._hold(value)
        if self._bytes > self._next_sweep:
            self._sweep()
        return value

    def write(self, text: str) -> None:
        """Output is counted as it is made, since a macro keeps its own until it returns."""
        self.check_clock()
        self._written += ITEM + len(text)
        if self._written > _VALUES_HELD * self._largest:
            raise SecurityError(f"it wrote more than {_VALUES_HELD * self._largest} characters")

    def _hold(self, value: Any) -> None:
        if id(value) not in self._values:
            self._values[id(value)] = value
            self._bytes += _RECORD_BYTES + sys.getsizeof(value)

    def _sweep(self) -> None:
        """Let go of what the template has dropped. Templates that build their text by `+` drop nearly everything."""
        probe = {0: object()}
        references_of_ours = sys.getrefcount(probe[0])
        for key in reversed(list(self._values)):  # a container is newer than its parts, and frees them
            if sys.getrefcount(self._values[key]) <= references_of_ours:
                self._bytes -= _RECORD_BYTES + sys.getsizeof(self._values.pop(key))
                self._extents.pop(key, None)
        if self._bytes > _VALUES_HELD * self._largest:
            raise SecurityError(f"it holds more than {_VALUES_HELD * self._largest} bytes")
        self._next_sweep = 2 * self._bytes + FREE_CHARACTERS
