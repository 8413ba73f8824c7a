"""Byte-level BPE vocabularies: `tokenizer.ggml.model` is "gpt2"."""

import warnings
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from qcandle.errors import FormatError
from qcandle.files.values import setting
from qcandle.once import built_once
from qcandle.text.splitting import SPLITTINGS
from qcandle.text.vocabulary import PREFIX, Vocabulary, listed
from qcandle.text.windows import MARGIN, encode_in_windows

# Tokens spell a visible Latin-1 byte as itself, and the other bytes as the characters from 256 on.
_VISIBLE = [byte for byte in range(33, 256) if chr(byte).isprintable()]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_HIDDEN)}
_OPEN_WORDS = 4  # at a window's end, which may be split otherwise once the text goes on


class BytePairs:
    adds_space = False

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

    @built_once
    def _encoder(self) -> Any:
        from tokenizers import Tokenizer, models

        ids = self.vocabulary.encodable()
        pairs = (merge.partition(" ") for merge in self._merges)
        merges = [(left, right) for left, _, right in pairs if left + right in ids and left in ids and right in ids]
        try:
            encoder = Tokenizer(models.BPE(ids, merges, ignore_merges=self._splitting.whole_words))
        except Exception as error:  # the library has no class of its own
            raise FormatError(f"the file's BPE vocabulary cannot be used: {error}") from None
        encoder.pre_tokenizer = self._splitting.pre_tokenizer()
        return encoder

    @built_once
    def _shared_ids(self) -> list[int]:
        """The library makes a new int for each id, which is four times the size of its place in a list."""
        return list(range(len(self.vocabulary.tokens)))

    def _shared(self, ids: list[int]) -> list[int]:
        return list(map(self._shared_ids.__getitem__, ids))

    def _encode_whole(self, text: str) -> list[int]:
        return self._shared(self._encoder.encode(text).ids)

    def _encode_start(self, window: str) -> tuple[list[int], int]:
        encoding = self._encoder.encode(window)
        words = encoding.word_ids
        if words and (settled := bisect_left(words, words[-1] - _OPEN_WORDS + 1)):
            return self._shared(encoding.ids[:settled]), encoding.token_to_chars(settled)[0]
        # A word of thousands of characters is cut between two tokens, where nothing merged.
        starts = (start for start, _ in reversed(encoding.offsets) if 0 < start <= len(window) - MARGIN)
        length = next(starts, len(window))
        return self._encode_whole(window[:length]), length

    def encode(self, text: str, *, may_add_space: bool = True) -> list[int]:
        return encode_in_windows(text, self._encode_whole, self._encode_start)

    def piece(self, token: int) -> bytes:
        text = self.vocabulary.tokens[token]
        try:
            return text.translate(_TO_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:  # an added token that is spelled as plain text
            return text.encode("utf-8", "surrogateescape")
