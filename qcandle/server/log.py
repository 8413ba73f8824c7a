"""A line on standard error for each request."""

import atexit
import os
import threading
import time
from contextlib import suppress
from queue import Full, Queue
from urllib.parse import quote

from qcandle.server.monitoring import Record

_POLLED = ("/health", "/metrics")
_LONGEST_WORD = 100
_MOST_UNWRITTEN = 1000  # lines


def _word(text: str) -> str:
    """As in a URL, so that it can hold no space, no line break and nothing that steers a terminal."""
    return quote(text[:_LONGEST_WORD], safe="/:", errors="replace")


def _line(record: Record) -> str:
    scope = record.scope
    address = scope["client"][0] if scope.get("client") else "-"
    words = [time.strftime("%Y-%m-%dT%H:%M:%S"), _word(address), _word(scope["method"]), _word(scope["path"])]
    words += [str(record.status), f"{record.seconds:.3f}s"]
    if visit := record.visit:
        words.append(f"model={_word(visit.served.name)}")
        words += [f"{kind}={tokens}" for kind, tokens in visit.usage()._asdict().items()]
    return " ".join(words) + "\n"


class RequestLog:
    """It writes on a thread of its own. If standard error is a pipe that nobody reads, lines are lost, not requests."""

    def __init__(self) -> None:
        self._lines = Queue[str](_MOST_UNWRITTEN)
        self._writer = threading.Thread(target=self._write, name="qcandle-log", daemon=True)
        self._writer.start()
        atexit.register(self._finish)

    def observe(self, record: Record) -> None:
        if record.scope["path"] not in _POLLED or record.status != 200:
            with suppress(Full):
                self._lines.put_nowait(_line(record))

    def _write(self) -> None:
        with suppress(OSError):
            while line := self._lines.get():
                os.write(2, line.encode())  # a thread stuck in `sys.stderr` would keep its lock, which exiting needs

    def _finish(self) -> None:
        with suppress(Full):
            self._lines.put_nowait("")
            self._writer.join(1)
