"""A failure, in the shape that the route's clients know."""

from typing import Any, NamedTuple, Self

from fastapi import Request
from fastapi.responses import JSONResponse, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from qcandle.errors import QcandleError

EXPECTED = (HTTPException, ValidationError, QcandleError, MemoryError, ClientDisconnect)
_OPENAI_KINDS = {
    401: ("authentication_error", "invalid_api_key"),
    403: ("permission_error", None),
    429: ("rate_limit_error", "queue_full"),
    503: ("server_error", None),
}
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _first_fault(error: ValidationError) -> str:
    """A field of several types has an error for each. The type that was meant got furthest."""
    found = max(error.errors(include_input=False), key=lambda each: [n for n in each["loc"] if isinstance(n, int)])
    place = [str(part) for part in found["loc"] if "[" not in str(part)]  # the others spell out a type
    return f"{'.'.join(place) or 'the body'}: {found['msg']}"


class Failure(NamedTuple):
    status: int
    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, MemoryError):
            return cls(503, "the server is out of memory")
        message = _first_fault(error) if isinstance(error, ValidationError) else str(error)
        return cls(400, message.encode("utf-8", "backslashreplace").decode())

    @property
    def _is_overflow(self) -> bool:
        """Agents shorten their history when they recognize it."""
        return "but the context holds" in self.message

    def for_openai(self) -> dict[str, Any]:
        usual = ("invalid_request_error", "context_length_exceeded" if self._is_overflow else None)
        kind, code = _OPENAI_KINDS.get(self.status, usual)
        return {"error": {"message": self.message, "type": kind, "param": None, "code": code}}

    def for_anthropic(self) -> dict[str, Any]:
        message = f"prompt is too long: {self.message}" if self._is_overflow else self.message
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def explain(request: Request, error: Exception) -> Response:
    failure = Failure.of(error)
    is_anthropic = request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    body = failure.for_anthropic() if is_anthropic else failure.for_openai()
    return JSONResponse(body, failure.status, {"retry-after": "1"} if failure.status == 429 else None)
