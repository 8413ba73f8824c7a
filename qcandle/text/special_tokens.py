"""Finding the tokens that are matched whole, before the text between them is merged."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from qcandle.text.vocabulary import OWN_PREFIX, Vocabulary, listed
from qcandle.text.windows import WINDOW

_ASCII_SPACES = " \t\n\v\f\r"
SPACES = _ASCII_SPACES + "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_WORD_CHARACTER = re.compile(r"\w")
_FEW = 8
_MAX_BRANCHING_DEPTH = 32
IGNORES_NAME = OWN_PREFIX + "ignores_name"  # the file's own flags say which tokens strip spaces


def is_named_as_phi3(metadata: Mapping[str, Any]) -> bool:
    """Then llama.cpp's control tokens strip the spaces after them."""
    return bool(re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE))


class Edges(NamedTuple):
    """What tokens do to the text beside them, by id."""

    strips_before: Mapping[int, str]  # these characters
    strips_after: Mapping[int, str]
    whole_words: Collection[int]  # are plain text when they touch a word

    @classmethod
    def read(cls, metadata: Mapping[str, Any], vocabulary: Vocabulary) -> "Edges":
        def marked(flag: str) -> list[int]:
            return listed(metadata, f"{flag}_token_ids", {int}, [], prefix=OWN_PREFIX)

        after = dict.fromkeys(marked("rstrip"), SPACES)
        if is_named_as_phi3(metadata) and not metadata.get(IGNORES_NAME):
            tokens = vocabulary.added | vocabulary.controls
            exempt = ("<unk>", "<s>", "<|endoftext|>")
            after |= {token: _ASCII_SPACES for text, token in tokens.items() if text not in exempt}
        return cls(dict.fromkeys(marked("lstrip"), SPACES), after, frozenset(marked("single_word")))


def _longest_of(texts: list[str], depth: int = 0) -> str:
    """A pattern that branches a character at a time: `re` would try each of Gemma's 6,000 tokens at every "<"."""
    if len(texts) <= _FEW or depth == _MAX_BRANCHING_DEPTH:
        return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    by_first = groupby(sorted(texts, reverse=True), key=lambda text: text[:1])  # a text that has ended comes last
    return "|".join(
        f"{re.escape(first)}(?:{_longest_of([text[1:] for text in group], depth + 1)})" for first, group in by_first
    )


def _touches_a_word(found: re.Match[str]) -> bool:
    before = found.string[max(0, found.start() - 1) : found.start()]
    after = found.string[found.end() : found.end() + 1]
    return bool(_WORD_CHARACTER.search(before + after))


class SpecialTokens:
    def __init__(self, ids: Mapping[str, int], edges: Edges) -> None:
        self.pattern = re.compile(f"({_longest_of(list(ids)) or '(?!)'})")
        self._ids = ids
        self._edges = edges
        self._longest = max(map(len, ids), default=0)

    def _matches(self, text: str) -> Iterator[re.Match[str]]:
        position = 0
        while position < len(text):
            limit = position + WINDOW
            found = self.pattern.search(text, position, limit + self._longest)
            if found and found.start() < limit:
                yield found
                position = found.end()
            else:
                position = limit

    def split(self, text: str) -> Iterator[tuple[str, int | None]]:
        """Each stretch of plain text, which may be empty, and the token after it. The last has none."""
        edges = self._edges
        start = 0
        swallowed = ""
        for found in self._matches(text):
            token = self._ids[found[0]]
            if token in edges.whole_words and _touches_a_word(found):
                continue
            yield text[start : found.start()].lstrip(swallowed).rstrip(edges.strips_before.get(token, "")), token
            start = found.end()
            swallowed = edges.strips_after.get(token, "")
        yield text[start:].lstrip(swallowed), None
