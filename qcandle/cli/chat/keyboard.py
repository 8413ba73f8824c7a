"""What a person types or pastes, a turn at a time."""

import select
import sys
from collections.abc import Callable
from contextlib import suppress

_QUOTES = '"""'
_PASTE_SECONDS = 0.03  # nobody types the next key sooner


def _has_more() -> bool:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])


class Keyboard:
    """From a pipe, each line is a turn."""

    def __init__(self, is_command: Callable[[str], bool]) -> None:
        self.is_terminal = sys.stdin.isatty()
        self._is_command = is_command
        self._typed_ahead: str | None = None
        if self.is_terminal:
            with suppress(ImportError):
                import readline  # which gives `input` line editing and history

                if "libedit" not in (readline.__doc__ or ""):
                    readline.parse_and_bind("set enable-bracketed-paste on")

    def turn(self) -> str:
        if not self.is_terminal:
            return input().strip()
        lines = [self._typed_ahead or input("> ")]
        self._typed_ahead = None
        before, quotes, first = lines[0].partition(_QUOTES)
        if quotes and before.strip() in ("", "/system"):
            return before + self._quoted(first)
        while not self._is_command(lines[0]) and _has_more():  # a paste that the terminal did not mark as one
            line = input("... ")
            if self._is_command(line):
                self._typed_ahead = line
                break
            lines.append(line)
        return "\n".join(lines).strip("\n").rstrip()

    def _quoted(self, first: str) -> str:
        lines = [first]
        while not lines[-1].rstrip().endswith(_QUOTES):
            lines.append(input("... "))
        return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")
