"""A record of each request that has ended. It holds counts and times, and nothing of a prompt or an answer."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qcandle.server.visit import Visit


class Record(NamedTuple):
    scope: Scope
    status: int
    began_at: float
    seconds: float
    visit: Visit | None  # if it reached a model


class Monitor:
    """Middleware that sees a streamed response to its end."""

    def __init__(self, app: ASGIApp, observers: Sequence[Callable[[Record], None]]) -> None:
        self._app = app
        self._observers = observers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        state = scope.setdefault("state", {})
        status = 500
        began_at = perf_counter()

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            record = Record(scope, status, began_at, perf_counter() - began_at, state.get("visit"))
            for observe in self._observers:
                observe(record)
