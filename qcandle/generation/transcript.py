"""An answer's tokens as text that ends before any stop string, and as the parts of a reply."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from qcandle.generation.stopping import StopFilter
from qcandle.replies.events import Content, Event
from qcandle.replies.parser import Parser
from qcandle.text.tokenizer import Detokenizer, Tokenizer


class Transcript:
    """The answer to a plain prompt is all content."""

    is_thinking = False

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Iterable[str]) -> None:
        self.events: list[Event] = []
        self._detokenizer = Detokenizer(tokenizer, after=prompt)
        self._filter = StopFilter(stops)

    @property
    def stop_text(self) -> str | None:
        return self._filter.found

    @property
    def has_ended(self) -> bool:
        return self._filter.has_stopped

    def add(self, token: int) -> str:
        """The text that is now certain."""
        return self._pass_on(self._filter.add(self._text_of(token)))

    def finish(self) -> str:
        rest = "" if self._filter.has_stopped else self._filter.add(self._text_of(None))
        return self._pass_on(rest + self._filter.finish())

    def _text_of(self, token: int | None) -> str:
        """None is the end."""
        return self._detokenizer.finish() if token is None else self._detokenizer.add(token)

    def _pass_on(self, text: str) -> str:
        if text:
            self.events.append(Content(text))
        return text


class _Piece(NamedTuple):
    text: str  # most control tokens have none
    control: str | None


class ChatTranscript(Transcript):
    """The parser reads the same text, and beside it the control tokens that the text leaves out."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], parser: Parser, stops: Iterable[str]) -> None:
        super().__init__(tokenizer, prompt, stops)
        self.events = parser.events
        self.is_thinking = parser.is_thinking
        self._parser = parser
        self._vocabulary = tokenizer._vocabulary
        self._unparsed = deque[_Piece]()  # what may still turn out to be a stop string, or to follow one
        self._certain = 0  # characters of it that have not

    @property
    def has_ended(self) -> bool:
        return super().has_ended or self._parser.has_ended

    def finish(self) -> str:
        text = super().finish()
        self._parser.finish()
        return text

    def _text_of(self, token: int | None) -> str:
        text = super()._text_of(token)
        tokens = self._vocabulary.tokens
        is_control = token is not None and token < len(tokens) and self._vocabulary.is_control(token)
        self._unparsed.append(_Piece(text, tokens[token] if token is not None and is_control else None))
        return text

    def _pass_on(self, text: str) -> str:
        self._certain += len(text)
        while self._unparsed:
            piece = self._unparsed[0]
            if len(piece.text) > self._certain:
                if piece.control is None:
                    self._parser.add(piece.text[: self._certain])
                    self._unparsed[0] = _Piece(piece.text[self._certain :], None)
                    self._certain = 0
                break
            self._unparsed.popleft()
            self._certain -= len(piece.text)
            if piece.control is None:
                self._parser.add(piece.text)
            else:
                self._parser.add_control(piece.control)
        self.is_thinking = self._parser.is_thinking
        return text
