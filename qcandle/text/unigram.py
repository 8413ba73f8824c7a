"""SentencePiece's Unigram vocabularies, such as XLM-RoBERTa's: `tokenizer.ggml.model` is "t5"."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from qcandle.errors import FormatError
from qcandle.files.values import setting
from qcandle.once import built_once
from qcandle.text.scheme import WordByWord
from qcandle.text.sentence_piece import SPACE, spelled
from qcandle.text.special_tokens import SPACES
from qcandle.text.vocabulary import PREFIX, TokenType, Vocabulary, listed, scores
from qcandle.text.windows import normalized

_GAP = re.compile(f"[{SPACES}]+{SPACE}?")


def _is_sound(charsmap: bytes) -> bool:
    """The library follows its links unchecked. It holds a size, a double-array trie, and texts that end with NUL."""
    size = int.from_bytes(charsmap[:4], "little")
    texts = charsmap[4 + size :]
    if not size or size % 1024 or not texts.endswith(b"\0") or texts.decode(errors="ignore").encode() != texts:
        return False
    units = np.frombuffer(charsmap, "<u4", size // 4, offset=4).astype(np.int64)
    is_node = units < 1 << 31
    shifts = np.where(units & 1 << 9, 8, 0)
    children = np.arange(len(units)) ^ ((units >> 10) << shifts)
    if not is_node[0] or children[is_node].max() >= len(units):
        return False
    has_text = is_node & (units & 1 << 8 != 0)
    starts = units[children[has_text]] & 0x7FFFFFFF
    character_starts = np.flatnonzero(np.frombuffer(texts, np.uint8) >> 6 != 0b10)
    return bool(np.isin(starts, character_starts).all())


class Unigram(WordByWord):
    adds_bos = True
    adds_eos = True

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.vocabulary = Vocabulary(metadata, {"padding": 0, "eos": 1, "unknown": 2})
        if self.vocabulary.unknown is None:
            raise FormatError(f"a Unigram vocabulary needs a {PREFIX}unknown_token_id")
        self._scores = scores(metadata, self.vocabulary)
        self.adds_space = setting(metadata, PREFIX + "add_space_prefix", bool, False)
        self._joins_spaces = setting(metadata, PREFIX + "remove_extra_whitespaces", bool, False)
        self._charsmap = bytes(byte & 0xFF for byte in listed(metadata, "precompiled_charsmap", {int}, []))
        if self._charsmap and not _is_sound(self._charsmap):
            raise FormatError(f"{PREFIX}precompiled_charsmap is damaged")

    def _model(self) -> Any:
        from tokenizers import models

        pieces = [(" ", 0.0)] * len(self.vocabulary.tokens)  # which matches nothing, once spaces are marked
        for text, token in self.vocabulary.encodable().items():
            if self.vocabulary.types[token] != TokenType.UNUSED:
                pieces[token] = (text, self._scores[token])
        return models.Unigram(pieces, self.vocabulary.unknown)

    def _pre_tokenizer(self) -> Any:
        from tokenizers.pre_tokenizers import Split

        return Split(SPACE, "merged_with_next")

    @built_once
    def _normalizer(self) -> Any:
        from tokenizers.normalizers import Precompiled

        return Precompiled(self._charsmap)

    def encode(self, text: str, *, may_add_space: bool = True) -> list[int]:
        if self._charsmap:
            text = normalized(text, self._normalizer)
        text = _GAP.sub(SPACE, text.strip(SPACES)) if self._joins_spaces else text.replace(" ", SPACE)
        if text and self.adds_space and may_add_space and not text.startswith(SPACE):
            text = SPACE + text
        return super().encode(text)

    def piece(self, token: int) -> bytes:
        return spelled(self.vocabulary.tokens[token])
