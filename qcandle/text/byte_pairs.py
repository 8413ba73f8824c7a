"""Byte-level BPE vocabularies: `tokenizer.ggml.model` is "gpt2"."""

import warnings
from collections.abc import Mapping
from typing import Any

from qcandle.files.values import setting
from qcandle.text.scheme import WordByWord
from qcandle.text.splitting import SPLITTINGS
from qcandle.text.vocabulary import PREFIX, Vocabulary, listed

# Tokens spell a visible Latin-1 byte as itself, and the other bytes as the characters from 256 on.
_VISIBLE = [byte for byte in range(33, 256) if chr(byte).isprintable()]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_HIDDEN)}


class BytePairs(WordByWord):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.vocabulary = Vocabulary(metadata, {})
        self._merges = listed(metadata, "merges", {str})
        name = setting(metadata, PREFIX + "pre", str, "") or "default"
        if name not in SPLITTINGS:
            warnings.warn(
                f"unknown {PREFIX}pre {name!r}: text is split as for GPT-2, and answers may suffer", stacklevel=2
            )
        self._splitting = SPLITTINGS.get(name, SPLITTINGS["gpt-2"])
        self.adds_bos = self._splitting.adds_bos

    def _model(self) -> Any:
        from tokenizers.models import BPE

        ids = self.vocabulary.encodable()
        pairs = (merge.partition(" ") for merge in self._merges)
        merges = [(left, right) for left, _, right in pairs if left + right in ids and left in ids and right in ids]
        return BPE(ids, merges, ignore_merges=self._splitting.whole_words)

    def _pre_tokenizer(self) -> Any:
        return self._splitting.pre_tokenizer()

    def piece(self, token: int) -> bytes:
        text = self.vocabulary.tokens[token]
        try:
            return text.translate(_TO_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:  # an added token that is spelled as plain text
            return text.encode("utf-8", "surrogateescape")
