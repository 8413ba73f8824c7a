"""How slow steps tell a caller where they are."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]  # (stage, done, total); total is 0 where it is unknown


def silent(stage: str, done: int, total: int) -> None:
    pass
