"""Responses that a later request may go on from. They are kept in memory only, and the oldest go first."""

import json
from collections import OrderedDict

from starlette.exceptions import HTTPException

from qcandle.server.sending import Json

MOST_BYTES = 64 << 20


class Store:
    """Items by id: a response's are its whole conversation, and an output item's are that item."""

    def __init__(self) -> None:
        self._entries = OrderedDict[str, str]()
        self._bytes = 0

    def add(self, key: str, items: list[Json]) -> None:
        self._entries[key] = json.dumps(items)
        self._bytes += len(self._entries[key])
        while self._bytes > MOST_BYTES:
            self._bytes -= len(self._entries.popitem(last=False)[1])

    def items(self, key: str) -> list[Json]:
        if key not in self._entries:
            raise HTTPException(404, f"{key[:100]!r} is not stored, or no longer: send the whole conversation as input")
        self._entries.move_to_end(key)
        items: list[Json] = json.loads(self._entries[key])
        return items
