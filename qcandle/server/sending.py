"""Responses, whole or as server-sent events, written without keeping the event loop from other clients."""

import json
import os
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.responses import Response, StreamingResponse

from qcandle.errors import QcandleError
from qcandle.server.errors import Failure

Json = dict[str, Any]


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def as_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def with_list(fields: Json, key: str, items: list[bytes]) -> Response:
    """The items are JSON already: encoding millions of numbers in one call would hold the GIL for seconds."""
    opening = as_json(fields | {key: []}).removesuffix(b"]}")
    return Response(opening + b",".join(items) + b"]}", media_type="application/json")


def event_stream(events: AsyncIterator[Json], on_failure: Callable[[Failure], Json], ending: str = "") -> Response:
    """An event that has a `type` is named by it. The status is sent before any failure, so that is an event too."""

    def framed(event: Json) -> str:
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    async def frames() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield framed(event)
        except (QcandleError, MemoryError) as error:
            yield framed(on_failure(Failure.of(error)))
        yield ending

    return StreamingResponse(frames(), media_type="text/event-stream", headers={"cache-control": "no-cache"})
