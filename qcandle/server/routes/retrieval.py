"""Embeddings and reranking. Texts are tokenized and read on their client's own threads, beside the shared steps."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from fastapi.responses import Response

from qcandle.embedding.passages import Fitting, Passage
from qcandle.embedding.pooling import Embedding, Ranking
from qcandle.errors import InputError
from qcandle.model import Model
from qcandle.server import schemas
from qcandle.server.endpoints import Start
from qcandle.server.engine import Job
from qcandle.server.sending import as_json, with_list


class Retrieval:
    def __init__(self, model: Model, name: str, fitting: Fitting) -> None:
        self._model = model
        self._name = name
        self._usual_fitting = fitting

    def try_out(self) -> None:
        """For a model that does nothing else."""
        limit = self._usual_fitting.limit
        if limit > self._model.context_length:
            raise InputError(f"the context length is {limit}, but this model's is {self._model.context_length}")
        if "scores" in self._model._open_runner().network.results:
            self._model.rerank("a", ["b"])
        else:
            self._model.embed("a")

    def _fitting(self, truncate: bool | None) -> Fitting:
        """Only generation can go past the model's own length."""
        usual = self._usual_fitting
        limit = min(usual.limit, self._model.context_length)
        return Fitting(limit, usual.truncate if truncate is None else truncate)

    def _head(self, passages: Sequence[Passage]) -> dict[str, Any]:
        count = sum(len(passage.ids) for passage in passages)
        return {"object": "list", "model": self._name, "usage": {"prompt_tokens": count, "total_tokens": count}}

    async def embed(self, body: schemas.EmbeddingBody, start: Start) -> Response:
        texts = schemas.each_text(body.input, schemas.MAX_EMBEDDINGS)
        embedding = Embedding(self._model._open_runner(), self._model.metadata)
        if (body.dimensions or 0) > embedding.width:
            raise InputError(f"dimensions is {body.dimensions}, but this model's embeddings have {embedding.width}")
        passages = await asyncio.to_thread(self._model._passages, texts, self._fitting(body.truncate))
        job = Job(embedding.vectors(passages, normalize=False))
        start([job])
        data = [b""] * len(passages)
        async for index, whole in job:
            vector = whole[: body.dimensions]
            unit = vector / (np.linalg.norm(vector) or 1)
            shown = base64.b64encode(unit.tobytes()).decode() if body.encoding_format == "base64" else unit.tolist()
            data[index] = as_json({"object": "embedding", "index": index, "embedding": shown})
        return with_list(self._head(passages), "data", data)

    async def rerank(self, body: schemas.RerankBody, start: Start) -> Response:
        ranking = Ranking(self._model._open_runner(), self._model.metadata)
        texts = body.texts()
        passages = await asyncio.to_thread(self._model._pairs, body.query, texts, self._fitting(body.truncate))
        job = Job(ranking.scores(passages))
        start([job])
        scores = {index: score async for index, score in job}
        results = []
        for index in sorted(scores, key=lambda index: (-scores[index], index))[: body.top_n]:
            document = {"document": {"text": texts[index]}} if body.return_documents else {}
            results.append(as_json({"index": index, "relevance_score": scores[index], **document}))
        return with_list(self._head(passages), "results", results)
