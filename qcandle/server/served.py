"""The models that a server has, and which of them a request means."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from starlette.exceptions import HTTPException

from qcandle.errors import InputError
from qcandle.model import Model
from qcandle.runtime.context import Context
from qcandle.server.engine import Engine, Job
from qcandle.server.filling import Filling
from qcandle.server.settings import Settings

Capability = Literal["chat", "completion", "infill", "embedding", "rerank"]


def _capabilities(model: Model) -> list[Capability]:
    """What it is made for. A model that generates also gives embeddings, but poor ones."""
    if model._generates:
        found: list[Capability] = ["chat", "completion"] if model.tokenizer.chat_template else ["completion"]
        with suppress(InputError):
            Filling(model)
            found.append("infill")
        return found
    return ["rerank"] if "scores" in model._open_runner().network.results else ["embedding"]


class ServedModel:
    def __init__(self, name: str, model: Model, settings: Settings) -> None:
        self.name = name
        self.model = model
        self.settings = settings
        self.capabilities = _capabilities(model)
        self.context_length = settings.context_length_of(model)
        self._try_out()
        self.engine = Engine(self.new_context, settings.parallel)
        self._created = int(time.time())

    def _try_out(self) -> None:
        """A model that cannot run should fail at once."""
        if self.model._generates:
            self.model.generate([0], max_tokens=2, context=self.new_context())
        elif "rerank" in self.capabilities:
            self.model.rerank("a", ["b"])
        else:
            self.model.embed("a")

    def new_context(self) -> Context:
        return self.model.context(max_length=self.context_length)

    def card(self) -> dict[str, Any]:
        openai = {"id": self.name, "object": "model", "created": self._created, "owned_by": "qcandle"}
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created))
        anthropic = {"type": "model", "display_name": self.name, "created_at": date}
        return openai | anthropic | {"capabilities": self.capabilities, "max_model_len": self.context_length}

    async def job_groups(self, prompts: list[Any], options: Any, count: int) -> list[list[Job]]:
        """For `count` answers to each prompt. Tokenizing and compiling happen off the event loop."""
        options = options | {"speculate": self.settings.speculate}
        requests = self.model._each_request(prompts, options, count, self.new_context)
        jobs = list(map(Job, await asyncio.to_thread(list, requests)))
        return [jobs[start : start + count] for start in range(0, len(jobs), count)]


class Catalog:
    def __init__(self, models: Mapping[str, Model], settings: Settings) -> None:
        wanted = settings.context_length or 0
        if not any(model._generates or wanted <= model.context_length for model in models.values()):
            longest = max(model.context_length for model in models.values())
            raise InputError(f"the context length is {wanted}, but this model's is {longest}")
        self.models: Sequence[ServedModel] = [ServedModel(name, model, settings) for name, model in models.items()]

    def named(self, name: str) -> ServedModel:
        for served in self.models:
            if served.name == name:
                return served
        names = ", ".join(repr(served.name) for served in self.models)
        raise HTTPException(404, f"there is no model {name[:200]!r}; this server has {names}")

    def choose(self, name: str | None, need: Capability) -> ServedModel:
        """An only model answers to any name. Without a name, the first that is made for the work does it."""
        if name and len(self.models) > 1:
            return self.named(name)
        return next((served for served in self.models if need in served.capabilities), self.models[0])
