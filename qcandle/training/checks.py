"""Checking the numbers that training is set up with."""

import math
from numbers import Integral, Real
from typing import Any

from qcandle.errors import InputError


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def not_negative(name: str, value: Any, *, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < below:
        bound = "finite" if below == math.inf else f"below {below:g}"
        raise InputError(f"{name} must be a number that is at least 0 and {bound}, not {value!r}")
    return float(value)
