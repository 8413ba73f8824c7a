"""The terminal: results on standard output, all else on standard error, and nobody's text taken as markup."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any, Self

from qcandle.errors import InputError, access_error

_STAGES = {
    "download": "downloading",
    "convert": "converting",
    "compile": "compiling kernels (first run only)",
    "load": "loading",
    "data": "reading the data",
    "prompt": "reading the prompt",
    "score": "scoring",
    "answer": "answering",
    "measure": "measuring",
    "read": "reading the text",
    "round": "rounding by the text",
}
_LONG_PROMPT = 256  # tokens


def harmless(text: str, keep: str = "\n\t") -> str:
    """Control characters as escapes, so that they cannot steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def notice(text: str) -> None:
    print(harmless(text, keep=""), file=sys.stderr, flush=True)


def write(text: str, *, is_dim: bool = False) -> None:
    if sys.stdout.isatty():
        text = harmless(text.replace("\r", ""))
        text = f"\x1b[2m{text}\x1b[22m" if is_dim and not os.environ.get("NO_COLOR") else text
    print(text, end="", flush=True)


def write_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)


def write_table(rows: list[tuple[Any, ...]], indent: str = "") -> None:
    cells = [[harmless(str(cell), keep="") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def size(count: float) -> str:
    unit = min(3, max(0, len(str(int(count))) - 1) // 3)
    return f"{count / 1000**unit:.{1 if unit else 0}f} {('B', 'kB', 'MB', 'GB')[unit]}"


def read_text(path: str | Path, *, newline: str | None = None) -> str:
    """A UTF-8 file, or standard input for "-"."""
    is_input = str(path) == "-"
    try:
        with open(0 if is_input else path, encoding="utf-8-sig", newline=newline, closefd=not is_input) as file:
            return file.read()
    except OSError as error:
        raise access_error("read", path, error) from None
    except UnicodeDecodeError:
        raise InputError(f"{'standard input' if is_input else path} is not UTF-8 text; save it as UTF-8") from None


def read_corpus(path: str) -> str:
    """As llama.cpp reads a text to measure on: with its own line ends, less the last."""
    return read_text(path, newline="").removesuffix("\n")


class Reporter:
    """A progress callback: a bar on a terminal, and elsewhere a line when a stage first begins."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._bar = None
        self._tasks: dict[str, Any] = {}

    def __call__(self, stage: str, done: int, total: int) -> None:
        if self._quiet or (stage == "prompt" and total < _LONG_PROMPT):
            return
        if sys.stderr.isatty():
            self._draw(stage, done, total)
        elif stage not in self._tasks:
            self._tasks[stage] = notice(f"{_STAGES[stage]}...")  # type: ignore[func-returns-value]

    def _draw(self, stage: str, done: int, total: int) -> None:
        from rich.console import Console
        from rich.progress import Progress

        bar: Any = self._bar or Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        if self._bar is None:
            self._bar = bar
            self._tasks = {}
            bar.start()
        if stage not in self._tasks:
            self._tasks[stage] = bar.add_task(_STAGES[stage], total=total or None)
        bar.update(self._tasks[stage], completed=done, total=total or None)

    def clear(self) -> None:
        """Take the bar away, before anything else is written."""
        if self._bar is not None:
            self._bar.stop()
        self._bar = None

    def silence(self) -> None:
        self.clear()
        self._quiet = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
