"""BERT's WordPiece vocabularies: `tokenizer.ggml.model` is "bert"."""

from collections.abc import Mapping
from typing import Any

from qcandle.errors import FormatError
from qcandle.files.values import setting
from qcandle.once import built_once
from qcandle.text.scheme import Frame, WordByWord
from qcandle.text.sentence_piece import SPACE, spelled
from qcandle.text.vocabulary import PREFIX, Vocabulary
from qcandle.text.windows import normalized

GOES_ON = "##"  # BERT marks the pieces that go on with a word, where GGUF marks those that start one
_UNKNOWN = "[UNK]"
_LONGEST_WORD = 100  # characters; a longer one is unknown


class WordPiece(WordByWord):
    adds_space = True

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        cls = setting(metadata, PREFIX + "cls_token_id", int, None)  # in older files, whose BOS may be anything
        if cls is not None:
            metadata = {**metadata, PREFIX + "bos_token_id": cls}
        vocabulary = self.vocabulary = Vocabulary(
            metadata, {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102}
        )
        if vocabulary.unknown is None:
            raise FormatError(f"a WordPiece vocabulary needs a {PREFIX}unknown_token_id")
        vocabulary.added = {text.removeprefix(SPACE) or text: token for text, token in vocabulary.added.items()}
        self._lowercase = setting(metadata, PREFIX + "normalizer.lowercase", bool, True)
        self._strip_accents = setting(metadata, PREFIX + "normalizer.strip_accents", bool, self._lowercase)

    def frame(self, metadata: Mapping[str, Any]) -> Frame:
        """Always [CLS] and [SEP], as in llama.cpp: files disagree on whether the second counts as an EOS."""
        closing = Frame.part(self.vocabulary.separator)
        is_doubled = all(setting(metadata, f"{PREFIX}add_{name}_token", bool, False) for name in ("eos", "sep"))
        return Frame(Frame.part(self.vocabulary.bos), closing, closing if is_doubled else [])

    def _model(self) -> Any:
        from tokenizers import models

        ids = self.vocabulary.encodable()
        pieces = {text[1:] if text.startswith(SPACE) else GOES_ON + text: token for text, token in ids.items()}
        pieces[_UNKNOWN] = self.vocabulary.unknown or 0
        return models.WordPiece(pieces, unk_token=_UNKNOWN, max_input_chars_per_word=_LONGEST_WORD)

    def _pre_tokenizer(self) -> Any:
        from tokenizers.pre_tokenizers import BertPreTokenizer

        return BertPreTokenizer()

    @built_once
    def _normalizer(self) -> Any:
        from tokenizers.normalizers import BertNormalizer

        return BertNormalizer(strip_accents=self._strip_accents, lowercase=self._lowercase)

    def _encode_start(self, window: str) -> tuple[list[int], int]:
        """Only the last word can go on. If it fills the window, just enough of it is left to be unknown."""
        encoding = self._encoder.encode(window)
        words = encoding.word_ids
        if not words or encoding.offsets[-1][1] < len(window):
            return self._shared(encoding.ids), len(window)
        settled = words.index(words[-1])
        start, _ = encoding.offsets[settled]
        return self._shared(encoding.ids[:settled]), max(start, len(window) - _LONGEST_WORD - 1)

    def encode(self, text: str, *, may_add_space: bool = True) -> list[int]:
        return super().encode(normalized(text, self._normalizer))

    def piece(self, token: int) -> bytes:
        return spelled(self.vocabulary.tokens[token])

    def literal(self, token: int) -> bytes:
        return self.piece(token)
