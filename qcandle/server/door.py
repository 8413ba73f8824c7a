"""What is checked before a request reaches a model: its size, its fields, and room in the queue."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from qcandle.server.schemas import Body
from qcandle.server.served import Catalog
from qcandle.server.settings import USUAL_BODY_BYTES, Settings
from qcandle.server.visit import Visit

Handler = Callable[[Any, Visit], Awaitable[Response]]
_BODY_SECONDS = 60
_BYTES_FOR_EACH = {"[{:": 32, ",": 4}  # of a body at its limit


def _check_structure(body: bytearray, body_bytes: int) -> None:
    """Parsing holds the GIL for each value. Counting punctuation bounds them, well above what any text has."""
    for marks, bytes_for_each in _BYTES_FOR_EACH.items():
        most = max(body_bytes, USUAL_BODY_BYTES) // bytes_for_each
        if sum(map(body.count, marks.encode())) > most:
            raise HTTPException(413, f"the request has more than {most} of the characters {marks!r}")


async def _read(request: Request, body_bytes: int) -> bytearray:
    """A body that is too large is read and dropped, or its sender would see a reset and not the error."""
    body = bytearray()
    size = 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                size += len(chunk)
                body += chunk if size <= body_bytes else b""
    except TimeoutError:
        raise HTTPException(408, f"the request did not arrive within {_BODY_SECONDS} seconds") from None
    if size > body_bytes:
        raise HTTPException(413, f"the request has {size} bytes, and the limit is {body_bytes}")
    _check_structure(body, body_bytes)
    return body


class Door:
    """Counts the requests that are inside. One leaves when its response ends or its client goes."""

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._body_bytes = settings.body_bytes
        self._places = settings.parallel * len(catalog.models) + settings.queue
        self.inside: set[asyncio.Task[None]] = set()

    def to(self, kind: type[Body], handle: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def admit(request: Request) -> Response:
            data = await _read(request, self._body_bytes)
            if len(self.inside) >= self._places:
                raise HTTPException(429, f"{len(self.inside)} requests are running or waiting, which is the limit")
            body = kind.model_validate_json(data)
            body.refuse_unsupported()
            visit = request.state.visit = Visit(self._catalog.choose(body.model, kind.needs))
            self._watch(request, visit)
            return await handle(body, visit)

        return admit

    def _watch(self, request: Request, visit: Visit) -> None:
        async def watch() -> None:
            await request.receive()  # the body is all read, so the next message is the end
            visit.client.has_left = True

        watcher = asyncio.create_task(watch())
        self.inside.add(watcher)
        watcher.add_done_callback(self.inside.discard)
