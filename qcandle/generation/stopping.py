"""Stop strings, in text that arrives in pieces."""

from collections.abc import Iterable


class StopFilter:
    """Lets through all that comes before the first stop string, and holds back what could still begin one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = list(stops)
        self._held = ""
        self.found: str | None = None

    @property
    def has_stopped(self) -> bool:
        return self.found is not None

    def add(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        if found := [stop for stop in self._stops if stop in text]:
            self._held = ""
            self.found = min(found, key=text.index)
            return text[: text.index(self.found)]
        starts = (start for start in range(len(text)) for stop in self._stops if stop.startswith(text[start:]))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held = self._held
        self._held = ""
        return held
