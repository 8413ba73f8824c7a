"""Rounding whole numbers up. These work on a kernel's integers too."""

from typing import Any


def ceil_div(count: Any, size: int) -> Any:
    """How many pieces of `size` it takes to hold `count`."""
    return (count + size - 1) // size


def round_up(count: Any, multiple: int) -> Any:
    return ceil_div(count, multiple) * multiple


def shortfall(count: int, multiple: int) -> int:
    """How far it is from `count` up to a multiple."""
    return -count % multiple
