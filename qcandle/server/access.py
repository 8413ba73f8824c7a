"""Who may use the server: whoever has its key, or without a key, any program but another site's page."""

import hmac
import ipaddress
import re

from fastapi import Request
from starlette.exceptions import HTTPException

from qcandle.server.settings import Settings

_PRIVATE_ENDINGS = (".localhost", ".local", ".internal", ".home.arpa")  # which nobody can register


def _has_key(request: Request, key: str) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = [request.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    return any(hmac.compare_digest(text.encode("latin-1"), key.encode()) for text in offered)


def _is_private(authority: str) -> bool:
    """The owner of any other name can serve a page, and then point the name at this machine: DNS rebinding."""
    host = re.sub(r":\d+$", "", authority).strip("[]")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_ENDINGS)
    return True


def _is_other_site(request: Request) -> bool:
    """A browser names the page's origin in every POST, even one that needs no preflight. Programs name none."""
    origin = request.headers.get("origin", "")
    scheme, _, authority = origin.lower().partition("://")
    if scheme not in ("http", "https"):  # an extension or a desktop app has a scheme of its own
        return origin == "null"  # which any page can have, in a sandboxed frame
    is_own = authority == request.headers.get("host", "").lower()
    is_own_behind_proxy = request.headers.get("sec-fetch-site") == "same-origin"
    cannot_be_rebound = scheme == "https" or _is_private(authority)
    return not ((is_own or is_own_behind_proxy) and cannot_be_rebound)


def check_access(request: Request, settings: Settings) -> None:
    origin = request.headers.get("origin", "")
    if settings.api_key:
        if not _has_key(request, settings.api_key):
            raise HTTPException(401, "the API key is missing or wrong")
    elif _is_other_site(request) and {origin, "*"}.isdisjoint(settings.cors_origins):
        raise HTTPException(403, f"a page from {origin} may not use this server, unless --cors-origin names it")
