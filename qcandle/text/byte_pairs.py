"""Byte-level BPE vocabularies: `tokenizer.ggml.model` is "gpt2"."""

import re
import string
import warnings
from collections.abc import Mapping
from typing import Any

from qcandle.files.values import setting
from qcandle.text.scheme import WordByWord
from qcandle.text.splitting import SPLITTINGS
from qcandle.text.vocabulary import OWN_PREFIX, PREFIX, Vocabulary, listed
from qcandle.text.windows import MARGIN

# Tokens spell a visible Latin-1 byte as itself, and the other bytes as the characters from 256 on.
_VISIBLE = [byte for byte in range(33, 256) if chr(byte).isprintable()]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_HIDDEN)}


def usable_merges(merges: list[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in merges)
    return [(left, right) for left, _, right in pairs if left + right in ids and left in ids and right in ids]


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
        self._whole_words = setting(metadata, OWN_PREFIX + "ignore_merges", bool, self._splitting.whole_words)

    def _model(self) -> Any:
        from tokenizers.models import BPE

        ids = self.vocabulary.encodable()
        return BPE(ids, usable_merges(self._merges, ids), ignore_merges=self._whole_words)

    def _pre_tokenizer(self) -> Any:
        return self._splitting.pre_tokenizer()

    def _encode_start(self, window: str) -> tuple[list[int], int]:
        """A number at the end waits for the next window, since its digits may be grouped from the right."""
        return super()._encode_start(window[:-MARGIN] + window[-MARGIN:].rstrip(string.digits))

    def encode(self, text: str, *, may_add_space: bool = True) -> list[int]:
        dropped = self._splitting.dropped
        return super().encode(re.sub(dropped, "", text) if dropped else text)

    def piece(self, token: int) -> bytes:
        text = self.vocabulary.tokens[token]
        try:
            return text.translate(_TO_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:  # an added token that is spelled as plain text
            return text.encode("utf-8", "surrogateescape")
