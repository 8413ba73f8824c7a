"""Embeddings and reranking. Texts are tokenized and read on their client's own threads, beside the shared steps."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from fastapi import Response
from pydantic import BaseModel, Field

from qcandle.embedding.passages import Fitting, Passage
from qcandle.embedding.pooling import Embedding, Ranking
from qcandle.errors import InputError
from qcandle.server import unsupported
from qcandle.server.engine import Job
from qcandle.server.schemas import Body, ListOf, Texts, each_text
from qcandle.server.sending import Json, as_json, with_list
from qcandle.server.served import ServedModel
from qcandle.server.visit import Visit

MAX_TEXTS = 2048


class EmbeddingBody(Body):
    needs = "embedding"
    lacks = unsupported.IN_RETRIEVAL

    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncate: bool | None = None


class Document(BaseModel):
    text: str


class RerankBody(Body):
    needs = "rerank"
    lacks = unsupported.IN_RETRIEVAL

    query: str
    documents: Annotated[ListOf[str | Document], Field(max_length=MAX_TEXTS)]
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None
    truncate: bool | None = None

    def texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]


def _fitting(served: ServedModel, truncate: bool | None) -> Fitting:
    limit = min(served.context_length, served.model.context_length)
    return Fitting(limit, served.settings.truncate if truncate is None else truncate)


def _head(passages: Sequence[Passage], visit: Visit) -> Json:
    count = visit.passage_tokens = sum(len(passage.ids) for passage in passages)
    return {"object": "list", "model": visit.served.name, "usage": {"prompt_tokens": count, "total_tokens": count}}


async def embed(body: EmbeddingBody, visit: Visit) -> Response:
    model = visit.served.model
    texts = each_text(body.input, MAX_TEXTS)
    embedding = Embedding(model._open_runner(), model.metadata)
    if (body.dimensions or 0) > embedding.width:
        raise InputError(f"dimensions is {body.dimensions}, but this model's embeddings have {embedding.width}")
    passages = await asyncio.to_thread(model._passages, texts, _fitting(visit.served, body.truncate))
    job = Job(embedding.vectors(passages, normalize=False))
    visit.start([job])
    data = [b""] * len(passages)
    async for index, whole in job:
        vector = whole[: body.dimensions]
        unit = vector / (np.linalg.norm(vector) or 1)
        shown = base64.b64encode(unit.tobytes()).decode() if body.encoding_format == "base64" else unit.tolist()
        data[index] = as_json({"object": "embedding", "index": index, "embedding": shown})
    return with_list(_head(passages, visit), "data", data)


async def rerank(body: RerankBody, visit: Visit) -> Response:
    model = visit.served.model
    ranking = Ranking(model._open_runner(), model.metadata)
    texts = body.texts()
    passages = await asyncio.to_thread(model._pairs, body.query, texts, _fitting(visit.served, body.truncate))
    job = Job(ranking.scores(passages))
    visit.start([job])
    scores = {index: score async for index, score in job}
    results = []
    for index in sorted(scores, key=lambda index: (-scores[index], index))[: body.top_n]:
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        results.append(as_json({"index": index, "relevance_score": scores[index], **document}))
    return with_list(_head(passages, visit), "results", results)
