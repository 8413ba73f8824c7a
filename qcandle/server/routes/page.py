"""The chat page's files. They hold nothing of the server's, so they need no key."""

from pathlib import Path

from fastapi.responses import FileResponse, Response
from starlette.exceptions import HTTPException

_FILES = {path.name: path for path in (Path(__file__).parents[1] / "page").iterdir()}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The page builds no markup from text. Should it ever, the browser would still load and run nothing from elsewhere.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cache-control": "no-cache",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
}


async def file(name: str) -> Response:
    path = _FILES.get(name)
    if path is None or path.suffix not in _TYPES:
        raise HTTPException(404, "the page has no such file")
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])


async def index() -> Response:
    return await file("index.html")
