"""Which route leads where."""

from collections.abc import Mapping

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response

from qcandle.model import Model
from qcandle.server import errors
from qcandle.server.access import check_access
from qcandle.server.door import Door, Handler
from qcandle.server.log import RequestLog
from qcandle.server.metrics import Metrics
from qcandle.server.monitoring import Monitor
from qcandle.server.routes import chat, completions, infill, messages, page, responses, retrieval, tokens
from qcandle.server.schemas import Body
from qcandle.server.served import Catalog
from qcandle.server.settings import Settings


def _posts() -> dict[str, tuple[type[Body], Handler]]:
    rerank = (retrieval.RerankBody, retrieval.rerank)
    return {
        "/v1/chat/completions": (chat.ChatBody, chat.chat),
        "/v1/completions": (completions.CompletionBody, completions.complete),
        "/v1/responses": (responses.ResponsesBody, responses.Responses().create),
        "/v1/messages": (messages.MessagesBody, messages.messages),
        "/v1/messages/count_tokens": (messages.MessagesBody, messages.count_tokens),
        "/v1/embeddings": (retrieval.EmbeddingBody, retrieval.embed),
        "/v1/rerank": rerank,  # Jina's
        "/v2/rerank": rerank,  # Cohere's
        "/rerank": rerank,  # llama.cpp's, as are the rest
        "/tokenize": (tokens.TokenizeBody, tokens.tokenize),
        "/detokenize": (tokens.DetokenizeBody, tokens.detokenize),
        "/infill": (infill.InfillBody, infill.infill),
    }


def create_app(models: Mapping[str, Model], settings: Settings) -> FastAPI:
    catalog = Catalog(models, settings)
    door = Door(catalog, settings)
    metrics = Metrics(catalog.models, door.inside)

    async def authorize(request: Request) -> None:
        check_access(request, settings)

    app = FastAPI(openapi_url=None)
    guarded = [Depends(authorize)]
    for path, (kind, handle) in _posts().items():
        app.post(path, dependencies=guarded)(door.to(kind, handle))
    app.get("/metrics", dependencies=guarded)(metrics.report)
    app.get("/")(page.index)
    app.get("/page/{name}")(page.file)

    @app.get("/v1/models", dependencies=guarded)
    async def all_models() -> Response:
        return JSONResponse({"object": "list", "data": [served.card() for served in catalog.models], "has_more": False})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def one_model(name: str) -> Response:
        return JSONResponse(catalog.named(name).card())

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "requests": len(door.inside)})

    for error in errors.EXPECTED:
        app.add_exception_handler(error, errors.explain)
    if origins := settings.cors_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    log = [RequestLog().observe] if settings.logs_requests else []
    app.add_middleware(Monitor, observers=[metrics.observe, *log])
    return app
