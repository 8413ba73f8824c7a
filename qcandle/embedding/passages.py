"""From a text, or a query and a document, to tokens that fit the model."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qcandle.errors import FormatError, InputError
from qcandle.text.length import far_too_many
from qcandle.text.messages import Disguise
from qcandle.text.tokenizer import Tokenizer

RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
_FIRST_TRY = 1 << 13  # characters of a text that is to be cut
_UNSETTLED = 256  # tokens at the end of a text's start, which what follows might change


class Passage(NamedTuple):
    ids: list[int]
    second_text: int | None = None  # where it begins, in a pair


@dataclass(frozen=True)
class Fitting:
    """What to do about a passage of more than `limit` tokens: cut it, or else refuse it."""

    limit: int
    truncate: bool

    def fitted(self, ids: list[int], closing: list[int]) -> list[int]:
        """If the ids end with `closing`, they still do."""
        if len(ids) <= self.limit:
            return ids
        closing = closing if ids[len(ids) - len(closing) :] == closing else []
        if not self.truncate or len(closing) >= self.limit:
            raise self.refusal(len(ids))
        return ids[: self.limit - len(closing)] + closing

    def refusal(self, length: int | str, what: str = "the text") -> InputError:
        advice = "" if self.truncate else "; ask to truncate it, or split it"
        return InputError(f"{what} has {length} tokens, but the context holds {self.limit}{advice}")

    def worth_encoding(self, tokenizer: Tokenizer, text: str) -> str:
        """Megabytes of text are cut or refused without tokenizing them all."""
        if not isinstance(text, str):
            raise InputError(f"a query or a document is a str, not a {type(text).__name__}")
        if not self.truncate:
            if count := far_too_many(tokenizer, self.limit, text):
                raise self.refusal(f"more than {count}")
            return text
        length = _FIRST_TRY
        while length < len(text) and len(tokenizer.encode(text[:length])) < self.limit + _UNSETTLED:
            length *= 4
        return text[:length]


def each_passage(make: Callable[[Any], Passage], texts: Sequence[Any], noun: str) -> list[Passage]:
    """An error says which of several texts caused it."""
    passages = []
    for number, text in enumerate(texts, 1):
        try:
            passages.append(make(text))
        except InputError as error:
            if len(texts) == 1:
                raise
            raise InputError(f"{noun} {number} of {len(texts)}: {error}") from None
    return passages


def joined_pairs(tokenizer: Tokenizer, query: str, documents: Sequence[str], fitting: Fitting) -> list[Passage]:
    """For a cross-encoder. The longer text of a pair is cut first."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(fitting.worth_encoding(tokenizer, text), add_special=False)

    frame = len(tokenizer._pair([], [])[0])
    room = fitting.limit - frame
    first = encode(query)

    def joined(document: str) -> Passage:
        second = encode(document)
        if len(first) + len(second) > room and (not fitting.truncate or room < 2):
            raise fitting.refusal(frame + len(first) + len(second), "the query with the document")
        half = (room + 1) // 2 if len(first) > len(second) else room // 2
        kept = first[: max(half, room - len(second))]
        return Passage(*tokenizer._pair(kept, second[: room - len(kept)]))

    return each_passage(joined, documents, "document")


def filled_templates(
    tokenizer: Tokenizer, template: str, query: str, documents: Sequence[str], fitting: Fitting
) -> list[Passage]:
    """For a decoder that is asked whether a document answers a query. Only the document is ever cut."""
    parts = re.fullmatch(r"(.*\{query\}.*)\{document\}(.*)", template, re.DOTALL)
    if not parts or "{query}" in parts[2]:
        raise FormatError(f"{RERANK_TEMPLATE} must have a {{query}}, and then a {{document}}")
    disguise = Disguise(tokenizer._controls)  # only the template can write control tokens

    def hidden(text: str) -> str:
        return disguise._hide(fitting.worth_encoding(tokenizer, text))

    def encode(text: str) -> list[int]:
        return tokenizer._encode(text, tokenizer._specials, disguise.reveal)

    opening = parts[1].replace("{query}", hidden(query))
    closing = encode(parts[2])
    if (length := len(encode(opening + parts[2]))) >= fitting.limit:
        raise InputError(f"the query has {length} tokens with its template, but the context holds {fitting.limit}")

    def filled(document: str) -> Passage:
        return Passage(fitting.fitted(encode(opening + hidden(document) + parts[2]), closing))

    return each_passage(filled, documents, "document")
