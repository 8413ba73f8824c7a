"""llama.cpp's /tokenize and /detokenize."""

import asyncio

from fastapi.responses import JSONResponse, Response
from pydantic import StrictInt

from qcandle.server.schemas import Body, ListOf
from qcandle.server.sending import as_json, with_list
from qcandle.server.visit import Visit
from qcandle.text.tokenizer import Tokenizer


class TokenizeBody(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: ListOf[StrictInt]


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    """Its text, or its bytes if they are only part of a character."""
    piece = tokenizer._piece(token, special=True)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


async def tokenize(body: TokenizeBody, visit: Visit) -> Response:
    tokenizer = visit.served.model.tokenizer

    def entries() -> list[bytes]:
        ids = tokenizer.encode(body.content, add_special=body.add_special, parse_special=body.parse_special)
        shown = {t: as_json({"id": t, "piece": _piece(tokenizer, t)} if body.with_pieces else t) for t in set(ids)}
        return [shown[token] for token in ids]

    return with_list({}, "tokens", await asyncio.to_thread(entries))


async def detokenize(body: DetokenizeBody, visit: Visit) -> Response:
    text = await asyncio.to_thread(visit.served.model.tokenizer.decode, body.tokens, special=True)
    return JSONResponse({"content": text})
