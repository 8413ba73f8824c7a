"""Where each token begins in a completion's text, in characters. Tokens that share a character begin with it."""

import codecs
import re
from collections.abc import Iterator, Sequence

from qcandle.text.tokenizer import Detokenizer, Tokenizer

_SPACES = re.compile(r"\s*")


class Offsets:
    """For text that is decoded from the tokens."""

    def __init__(self, tokenizer: Tokenizer, start: int = 0, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, after=after)
        self._position = start

    def add(self, token: int) -> int:
        start = self._position
        text = self._detokenizer.add(token)
        self._position += len(text)
        piece = self._tokenizer._piece(token, special=False)
        continues_character = b"\x80" <= piece[:1] < b"\xc0"
        if continues_character:
            return start
        own_text = codecs.getincrementaldecoder("utf-8")("replace").decode(piece)
        return start + max(0, len(text) - len(own_text))  # after the U+FFFD of a character that it cut short


def offsets_in_source(tokenizer: Tokenizer, ids: Sequence[int], source: str) -> Iterator[int]:
    """For the text that they were encoded from, where encoding may have added BOS and added or dropped spaces."""
    detokenizer = Detokenizer(tokenizer, special=True)
    controls = set(tokenizer._vocabulary.controls.values())
    position = 0
    for token in ids:
        text = detokenizer.add(token)
        if not source.startswith(text, position):
            if text.startswith(" "):
                text = text[1:]
            spaces = _SPACES.match(source, position)
            if spaces and text and source.startswith(text, spaces.end()) and position:
                position = spaces.end()
        yield position
        if token not in controls or source.startswith(text, position):
            position = min(len(source), position + len(text))
