"""The routes, and what is checked before a request reaches the model: its key, its size, and room in the queue."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from qcandle.embedding.passages import Fitting
from qcandle.errors import QcandleError
from qcandle.model import Model
from qcandle.server import schemas
from qcandle.server.endpoints import Endpoints, Start, error_body
from qcandle.server.engine import Client, Engine, Job
from qcandle.server.routes.retrieval import Retrieval

_KINDS = {
    401: ("authentication_error", "invalid_api_key"),
    429: ("rate_limit_error", "queue_full"),
    503: ("server_error", None),
}
_BODY_SECONDS = 60
_USUAL_BODY_BYTES = 8 << 20
_BYTES_FOR_EACH = {"[{:": 32, ",": 4}  # of a body at its limit


class Limits(NamedTuple):
    context_length: int
    parallel: int
    queue: int
    body_bytes: int
    truncate: bool = False  # texts to embed or rerank, unless a request says otherwise


def _explain(_: Request, error: Exception) -> Response:
    status = 400
    message = str(error)
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    elif isinstance(error, ValidationError):
        # A field of several types has an error for each. The type that was meant got furthest.
        found = max(error.errors(include_input=False), key=lambda each: [n for n in each["loc"] if isinstance(n, int)])
        message = f"{'.'.join(map(str, found['loc'])) or 'the body'}: {found['msg']}"
    elif isinstance(error, MemoryError):
        status = 503
        message = "the server is out of memory"
    code = "context_length_exceeded" if "but the context holds" in message else None
    body = error_body(message, *_KINDS.get(status, ("invalid_request_error", code)))
    return JSONResponse(body, status, {"retry-after": "1"} if status == 429 else None)


def _check_structure(body: bytearray, body_bytes: int) -> None:
    """Parsing holds the GIL for each value. Counting punctuation bounds them, well above what any text has."""
    for marks, bytes_for_each in _BYTES_FOR_EACH.items():
        most = max(body_bytes, _USUAL_BODY_BYTES) // bytes_for_each
        if sum(map(body.count, marks.encode())) > most:
            raise HTTPException(413, f"the request has more than {most} of the characters {marks!r}")


class _Door:
    """Counts the requests that are inside. One leaves when its response ends or its client goes."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self._limits = limits
        self.inside: set[asyncio.Task[None]] = set()

    async def _body(self, request: Request) -> bytearray:
        """A body that is too large is read and dropped, or its sender would see a reset and not the error."""
        body = bytearray()
        size = 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    size += len(chunk)
                    body += chunk if size <= self._limits.body_bytes else b""
        except TimeoutError:
            raise HTTPException(408, f"the request did not arrive within {_BODY_SECONDS} seconds") from None
        if size > self._limits.body_bytes:
            raise HTTPException(413, f"the request has {size} bytes, and the limit is {self._limits.body_bytes}")
        _check_structure(body, self._limits.body_bytes)
        return body

    async def admit(
        self, request: Request, kind: type[schemas.Body], handle: Callable[[Any, Start], Awaitable[Response]]
    ) -> Response:
        body = await self._body(request)
        client = Client()
        if len(self.inside) >= self._limits.parallel + self._limits.queue:
            raise HTTPException(429, f"{len(self.inside)} requests are running or waiting, which is the limit")

        async def watch() -> None:
            await request.receive()  # the body is all read, so the next message is the end
            client.has_left = True

        def start(new: Sequence[Job]) -> None:
            for job in new:
                self._engine.submit(job, client)

        watcher = asyncio.create_task(watch())
        self.inside.add(watcher)
        watcher.add_done_callback(self.inside.discard)
        return await handle(kind.model_validate_json(body), start)


def create_app(model: Model, name: str, limits: Limits, api_key: str | None, *, speculate: bool = True) -> FastAPI:
    new_context = partial(model.context, max_length=limits.context_length)
    retrieval = Retrieval(model, name, Fitting(limits.context_length, limits.truncate))
    if model._generates:  # a model that cannot run should fail at once
        model.generate([0], max_tokens=2, context=new_context())
    else:
        retrieval.try_out()
    door = _Door(Engine(new_context, limits.parallel), limits)
    endpoints = Endpoints(model, name, new_context, speculate)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "qcandle"}

    async def authorize(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), api_key.encode())
        ):
            raise HTTPException(401, "the API key is missing or wrong")

    app = FastAPI(openapi_url=None)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])
    for kind in (HTTPException, ValidationError, QcandleError, MemoryError, ClientDisconnect):
        app.add_exception_handler(kind, _explain)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "requests": len(door.inside)})

    @v1.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @v1.get("/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            raise HTTPException(404, f"there is no model {wanted!r}; this server has {name!r}")
        return JSONResponse(card)

    @v1.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await door.admit(request, schemas.ChatBody, endpoints.chat)

    @v1.post("/completions")
    async def complete(request: Request) -> Response:
        return await door.admit(request, schemas.CompletionBody, endpoints.complete)

    @v1.post("/embeddings")
    async def embed(request: Request) -> Response:
        return await door.admit(request, schemas.EmbeddingBody, retrieval.embed)

    async def rerank(request: Request) -> Response:
        return await door.admit(request, schemas.RerankBody, retrieval.rerank)

    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):  # Jina's, Cohere's, and one more of llama.cpp's
        app.post(path, dependencies=[Depends(authorize)])(rerank)

    app.include_router(v1)
    return app
