"""What a chat template's call would cost, in characters, worked out before it is made: C cannot be interrupted.

Each estimate has the signature of what it estimates, after a function that gives a value's size.
"""

import re
import string
from collections.abc import Callable, Mapping
from typing import Any

from jinja2.exceptions import SecurityError

from qcandle.text.template_budget import ITEM, MAX_BITS

Size = Callable[[Any], int]
Estimate = Callable[..., int]
_STEPS_IN_A_CHARACTER = 256  # comparisons of a search that are as bad as making one character


def _whole(number: Any) -> int:
    return abs(number) if isinstance(number, int) else 0


def linear(size: Size, /, *arguments: Any, **options: Any) -> int:
    """At most a few times its operands, so the result is checked instead."""
    return 0


def _unknown(size: Size, /, *arguments: Any, **options: Any) -> int:
    """Any number may be a count or a width, and any part may meet any other. Small uses pass."""
    return sum(size(value) + _whole(value) for value in (*arguments, *options.values())) ** 2


def _padded(size: Size, text: Any, width: Any = 0, *fill: Any) -> int:
    return _whole(width)


def _replaced(size: Size, text: Any, old: Any, new: Any, count: Any = None) -> int:
    if not isinstance(text, bytes):
        text, old, new = map(str, (text, old, new))
    found = text.count(old)
    if isinstance(count, int) and count >= 0:
        found = min(found, count)
    return found * size(new)


def _joined_by_filter(size: Size, items: Any, d: Any = "", attribute: Any = None) -> int:
    return len(items) * len(str(d))


def _joined(size: Size, separator: Any, items: Any) -> int:
    return len(items) * len(separator)


def _searched(size: Size, text: Any, /, *arguments: Any, **options: Any) -> int:
    """Python's searches from the right, and for any of several characters, try every pair of positions."""
    return size(text) * sum(map(size, (*arguments, *options.values()))) // _STEPS_IN_A_CHARACTER


def _indented(size: Size, text: Any, width: Any = 4, first: Any = False, blank: Any = False) -> int:
    return (len(str(text).splitlines()) + 1) * (_whole(width) + size(width))


def _as_json(size: Size, value: Any, ensure_ascii: Any = False, **options: Any) -> int:
    """Each item takes separators, and an indent for each level above it."""
    indent = _whole(options.get("indent")) + size(options.get("indent"))
    separators = sum(map(size, options.get("separators") or ()))

    def layout(part: Any, depth: int) -> int:
        items = part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ()
        return separators + depth * indent + sum(layout(item, depth + 1) for item in items)

    return layout(value, 1) if indent or separators else 0


def _rounded(size: Size, value: Any, precision: Any = 0, method: Any = None) -> int:
    return _whole(precision) ** 2


def _summed(size: Size, items: Any, attribute: Any = None, start: Any = 0) -> int:
    """Adding lists copies all that came before."""
    if isinstance(start, int | float):
        return 0
    return len(items) * (size(items) + size(start)) // (ITEM * _STEPS_IN_A_CHARACTER)


def _grouped(size: Size, items: Any, /, *arguments: Any, **options: Any) -> int:
    return ITEM * sum(map(_whole, (*arguments, *options.values())))


def _hashed(size: Size, pairs: Any = (), /, **entries: Any) -> int:
    """Keys can be chosen to collide."""
    return len(pairs) ** 2 // ITEM


def _interpolated(size: Size, text: Any, values: Any) -> int:
    pattern = text.decode("latin-1") if isinstance(text, bytes) else str(text)
    fields = re.findall(r"[%)][-#0 +]*([0-9]*|\*)(?:\.([0-9]*|\*))?[hlL]?[a-zA-Z]", pattern)
    given = max(map(_whole, values), default=0) if isinstance(values, tuple) else 0
    widths = sum(given if width == "*" else int(width or 0) for field in fields for width in field)
    return widths + (len(fields) * size(values) if isinstance(values, Mapping) else 0)


def _formatted_by_filter(size: Size, text: Any, /, *arguments: Any, **options: Any) -> int:
    return _interpolated(size, text, options or arguments)


def _formatted(size: Size, text: str, /, *arguments: Any, **options: Any) -> int:
    specifications = [found for _, _, found, _ in string.Formatter().parse(text) if found is not None]
    if any("{" in specification for specification in specifications):
        raise SecurityError("a field of format() cannot take its width from another field")
    widths = sum(int(digits) for specification in specifications for digits in re.findall(r"\d+", specification))
    return widths + len(specifications) * max(map(size, (*arguments, *options.values())), default=0)


def _multiplied(size: Size, left: Any, right: Any) -> int:
    if isinstance(left, int) and isinstance(right, int):
        return 0
    return size(left) * _whole(right) + size(right) * _whole(left)


def _raised(size: Size, base: Any, exponent: Any) -> int:
    if isinstance(base, int) and isinstance(exponent, int) and base.bit_length() * exponent > MAX_BITS:
        raise SecurityError("the result of ** is too large")
    return 0


def _remainder(size: Size, value: Any, num: Any = 2) -> int:
    return _interpolated(size, value, num) if isinstance(value, str | bytes) else 0


def _subtracted(size: Size, left: Any, right: Any) -> int:
    """A dictionary's keys are a set, and this hashes the other operand."""
    return 0 if isinstance(left, int | float) else _unknown(size, left, right) // ITEM**3


def _named(estimate: Estimate, names: str) -> dict[str, Estimate]:
    return dict.fromkeys(names.split(), estimate)


class _Estimates(dict[str, Estimate]):
    def __missing__(self, name: str) -> Estimate:
        return _unknown


OPERATORS = _Estimates({"+": linear, "-": _subtracted, "*": _multiplied, "**": _raised, "%": _remainder})
TESTS = _named(_remainder, "odd even divisibleby")  # all the others compare
FILTERS = _Estimates(
    _named(linear, "abs attr capitalize count d default dictsort e escape filesizeformat first float forceescape")
    | _named(linear, "groupby int items last length list lower map max min random reject rejectattr reverse safe")
    | _named(linear, "select selectattr sort string title truncate unique upper urlencode wordcount xmlattr")
    | _named(_grouped, "batch slice")
    | {"center": _padded, "format": _formatted_by_filter, "indent": _indented, "join": _joined_by_filter}
    | {"replace": _replaced, "round": _rounded, "sum": _summed, "tojson": _as_json, "trim": _searched}
)
METHODS = _Estimates(
    _named(linear, "capitalize casefold copy count endswith find get index items keys lower partition removeprefix")
    | _named(linear, "removesuffix split splitlines startswith swapcase title upper values isalnum isalpha isascii")
    | _named(linear, "isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper")
    | _named(_padded, "center ljust rjust zfill")
    | _named(_searched, "strip lstrip rstrip rfind rindex rpartition rsplit")
    | _named(_formatted, "format format_map")
    | {"join": _joined, "replace": _replaced}
)
FUNCTIONS = _Estimates(_named(_hashed, "dict namespace") | _named(linear, "cycler joiner range raise_exception"))
NEED_EVERY_ITEM = (
    _joined,
    _joined_by_filter,
    _summed,
    _as_json,
    _hashed,
    _subtracted,
    _unknown,
)  # so an iterator is read first
