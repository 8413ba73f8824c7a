"""Things that are built on first use, in a process that has threads and may fork."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

# A child has only the thread that forked, so a lock that another held would stay held: that of a module that was being
# imported, for one. A fork therefore waits for whoever holds this.
no_fork = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)


class built_once(Generic[Value]):
    """Like `functools.cached_property`, but no child process inherits the value half built."""

    def __init__(self, build: Callable[[Any], Value]) -> None:
        self._build = build

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        name = self._build.__name__
        with no_fork:
            if name not in vars(instance):
                vars(instance)[name] = self._build(instance)
        return vars(instance)[name]
