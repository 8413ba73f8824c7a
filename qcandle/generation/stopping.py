"""Stop strings, in text that arrives in pieces."""

from collections.abc import Iterable


class StopFilter:
    """Lets through all that comes before the first stop string, and holds back what could still begin one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = list(stops)
        self._held = ""
        self.has_stopped = False

    def add(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._held = ""
            self.has_stopped = True
            return text[: min(found)]
        starts = (start for start in range(len(text)) for stop in self._stops if stop.startswith(text[start:]))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held = self._held
        self._held = ""
        return held
