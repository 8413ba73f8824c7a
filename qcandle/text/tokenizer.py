"""`Tokenizer`: text to ids and back, from a file's own vocabulary."""

from __future__ import annotations

import codecs
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from qcandle.errors import FormatError, InputError
from qcandle.files import model_file
from qcandle.files.ollama import with_usual_keys
from qcandle.files.values import setting
from qcandle.once import built_once, no_fork
from qcandle.text.character_pairs import CharacterPairs, byte_or_character_pairs
from qcandle.text.habits import Habits
from qcandle.text.messages import Disguise, Message, plain, with_channels_apart
from qcandle.text.scheme import Scheme
from qcandle.text.sentence_piece import SentencePiece
from qcandle.text.special_tokens import Edges, SpecialTokens
from qcandle.text.unigram import Unigram
from qcandle.text.vocabulary import OWN_PREFIX, PREFIX, TokenType
from qcandle.text.windows import composed
from qcandle.text.word_piece import WordPiece

_NOT_SPELLED = frozenset({TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED})
_SCHEMES: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "llama": SentencePiece,
    "gpt2": byte_or_character_pairs,
    "gemma4": CharacterPairs,
    "bert": WordPiece,
    "t5": Unigram,
}


def checked_ids(ids: Iterable[int], vocabulary_size: int) -> list[int]:
    try:
        tokens = [operator.index(token) for token in ids]
    except TypeError:
        raise InputError("token ids must be a flat sequence of integers") from None
    for token in tokens:
        if not 0 <= token < vocabulary_size:
            raise InputError(f"token id {token} is out of range: the vocabulary has {vocabulary_size} tokens")
    return tokens


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        metadata = with_usual_keys(metadata)
        model = setting(metadata, PREFIX + "model", str)
        if model not in _SCHEMES:
            raise FormatError(f"the tokenizer {model!r} is not supported; qcandle has {', '.join(_SCHEMES)}")
        self._scheme = _SCHEMES[model](metadata)
        vocabulary = self._vocabulary = self._scheme.vocabulary
        self._opening, self._closing, self._reopening = self._scheme.frame(metadata)
        self._template: str | None = setting(metadata, "tokenizer.chat_template", str, None)
        self._tool_template: str | None = setting(metadata, "tokenizer.chat_template.tool_use", str, None)
        self._edges = Edges.read(metadata, vocabulary)
        self._composes: bool = setting(metadata, PREFIX + "normalizer.nfc", bool, False)
        self._space_after_special: bool = setting(
            metadata, OWN_PREFIX + "space_after_special", bool, self._scheme.space_after_special
        )

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Tokenizer:
        with model_file.open(path) as file:
            return cls(file.metadata)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    @property
    def chat_template(self) -> str | None:
        return self._template

    @built_once
    def _added(self) -> SpecialTokens:
        return SpecialTokens(self._vocabulary.added, self._edges)

    @built_once
    def _controls(self) -> re.Pattern[str]:
        return SpecialTokens(self._vocabulary.controls, self._edges).pattern

    @built_once
    def _specials(self) -> SpecialTokens:
        return SpecialTokens(self._vocabulary.added | self._vocabulary.controls, self._edges)

    @built_once
    def _habits(self) -> Habits:
        return Habits(lambda messages, variables: self._render_chat(messages, variables, Disguise(self._controls)))

    def _encode(
        self, text: str, specials: SpecialTokens, reveal: Callable[[str], str] = str, *, continues: bool = False
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: it holds {text[error.start]!r}") from None
        ids = []
        may_add_space = not continues
        for stretch, token in specials.split(text):
            if words := reveal(stretch):
                ids += self._scheme.encode(composed(words) if self._composes else words, may_add_space=may_add_space)
            if token is not None:
                ids.append(token)
            may_add_space = self._space_after_special
        return ids

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """`add_special` adds BOS and EOS as the file asks; `parse_special` reads control tokens in the text."""
        if not isinstance(text, str):
            raise InputError(f"the text must be a str, not a {type(text).__name__}")
        ids = self._encode(text, self._specials if parse_special else self._added)
        if add_special:
            ids = self._opened(ids)
            ids += self._closing
        return ids

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._opening else self._opening + ids

    def _pair(self, first: list[int], second: list[int]) -> tuple[list[int], int]:
        """Two texts as a cross-encoder reads them, and where the second token type starts.

        BERT has `[CLS] a [SEP] b [SEP]`. RoBERTa has `<s> a </s></s> b </s>`, all of it in the first type.
        """
        start = self._opening + first + self._closing
        ids = start + self._reopening + second + self._closing
        return ids, len(ids if self._reopening else start)

    def _anchor(self) -> int:
        """The token that stands before a text when nothing else does."""
        anchor = self._vocabulary.eos if self._vocabulary.bos is None else self._vocabulary.bos
        if anchor is None:
            raise InputError("the prompt is empty, and the model has no token to begin a text with")
        return anchor

    def encode_chat(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **template_variables: Any
    ) -> list[int]:
        """Only the template can write control tokens: in messages and variables, their text stays text."""
        turns = self._habits.with_system_in_place(plain(messages))
        variables = {**template_variables, "add_generation_prompt": add_generation_prompt}
        disguise = Disguise(self._controls)
        return self._encode_rendered(self._render_chat(turns, variables, disguise), disguise)

    def _encode_rendered(self, text: str, disguise: Disguise) -> list[int]:
        return self._opened(self._encode(text, self._specials, disguise.reveal))

    def _render_chat(
        self, messages: Sequence[Message], template_variables: Mapping[str, Any], disguise: Disguise
    ) -> str:
        with no_fork:
            from qcandle.text.template import render

        source = self._tool_template if template_variables.get("tools") and self._tool_template else self._template
        if not source:
            raise InputError("this model has no chat template, so it takes plain text and not messages")
        vocabulary = self._vocabulary
        named = vocabulary.roles()
        variables = {f"{name}_token": vocabulary.tokens[token] for name, token in named.items() if token is not None}
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **template_variables}
        turns = plain(messages)
        if vocabulary.has_channels:
            turns = list(map(with_channels_apart, turns))
        return render(source, variables | disguise.hide(given | {"messages": turns}))

    def _piece(self, token: int, special: bool) -> bytes:
        vocabulary = self._vocabulary
        kind = vocabulary.types[token] if token < len(vocabulary.tokens) else TokenType.UNUSED  # a row of padding
        if kind not in _NOT_SPELLED:
            return self._scheme.piece(token)
        is_text = kind == TokenType.USER_DEFINED or token in vocabulary.always_shown
        is_shown = is_text or (special and kind != TokenType.UNUSED)
        return self._scheme.literal(token) if is_shown else b""

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """`special` shows control tokens. Bytes that form no character become U+FFFD."""
        decoder = Detokenizer(self, special=special)
        return "".join(map(decoder.add, checked_ids(ids, len(self)))) + decoder.finish()


class Detokenizer:
    """Text from one token at a time. A character that is split across tokens waits until it is whole."""

    def __init__(self, tokenizer: Tokenizer, *, special: bool = False, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._bos = tokenizer._vocabulary.bos
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = tokenizer._scheme.adds_space and all(token == self._bos for token in after)

    def add(self, token: int) -> str:
        piece = self._tokenizer._piece(token, self._special)
        if self._drops_space and token != self._bos:  # the one that encoding put before the text
            piece = piece.removeprefix(b" ")
            self._drops_space = False
        return self._decoder.decode(piece)

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)
