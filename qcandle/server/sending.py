"""Writing JSON without keeping the event loop from other clients."""

import json
from typing import Any

from fastapi.responses import Response


def as_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def with_list(fields: dict[str, Any], key: str, items: list[bytes]) -> Response:
    """The items are JSON already: encoding millions of numbers in one call would hold the GIL for seconds."""
    opening = as_json(fields | {key: []}).removesuffix(b"]}")
    return Response(opening + b",".join(items) + b"]}", media_type="application/json")
