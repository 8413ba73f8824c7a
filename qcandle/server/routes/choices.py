"""What OpenAI's two kinds of completion share: a list of choices, whole or in parts."""

import time
from collections.abc import AsyncIterator, Sequence

from fastapi import Response

from qcandle.server.engine import Job
from qcandle.server.errors import Failure
from qcandle.server.schemas import Choices
from qcandle.server.sending import Json, as_json, event_stream, new_id, with_list
from qcandle.server.visit import Usage, Visit
from qcandle.text.tokenizer import Tokenizer

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Choice:
    id_prefix: str
    whole_kind: str
    part_kind: str

    def __init__(self, index: int, job: Job, tokenizer: Tokenizer) -> None:
        self.index = index
        self.job = job
        self.answer = job.answer
        self._tokenizer = tokenizer

    def _text(self, token: int) -> str:
        return self._tokenizer._piece(token, special=True).decode("utf-8", "backslashreplace")

    def parts(self) -> AsyncIterator[Json]:
        """The entries of `choices` in a stream."""
        raise NotImplementedError

    async def whole(self) -> Json:
        raise NotImplementedError


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }


async def respond(choices: Sequence[Choice], body: Choices, visit: Visit) -> Response:
    first = choices[0]
    kind = first.part_kind if body.stream else first.whole_kind
    head = {"id": new_id(first.id_prefix), "object": kind, "created": int(time.time()), "model": visit.served.name}
    if not body.stream:
        wholes = [as_json(await choice.whole()) for choice in choices]
        return with_list(head | {"usage": _usage(visit.usage())}, "choices", wholes)

    async def chunks() -> AsyncIterator[Json]:
        for choice in choices:
            async for part in choice.parts():
                yield head | {"choices": [part]}
        if body.stream_options and body.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(visit.usage())}

    return event_stream(chunks(), Failure.for_openai, ending="data: [DONE]\n\n")
