"""BPE on characters, with SentencePiece's marked spaces and byte tokens: `tokenizer.ggml.model` is "gemma4"."""

import re
from collections.abc import Mapping
from typing import Any

from qcandle.errors import FormatError
from qcandle.files.values import setting
from qcandle.text.byte_pairs import BytePairs, usable_merges
from qcandle.text.scheme import Frame, Scheme, WordByWord
from qcandle.text.sentence_piece import SPACE, spelled
from qcandle.text.vocabulary import PREFIX, Vocabulary, listed

_UNMARKED_LINE = re.compile(f"^(?=[^ {SPACE}\n])", re.MULTILINE)


class CharacterPairs(WordByWord):
    space_after_special = False
    _word = r"[^\n]+"

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.vocabulary = Vocabulary(metadata, {})
        self._merges = listed(metadata, "merges", {str})
        prepend = setting(metadata, PREFIX + "metaspace.prepend_scheme", str, "never")
        if prepend not in ("never", "first"):
            raise FormatError(f"{PREFIX}metaspace.prepend_scheme {prepend!r} is not supported with merges")
        self.adds_space = prepend == "first"

    def frame(self, metadata: Mapping[str, Any]) -> Frame:
        """Gemma 4 needs its BOS, though the first files of it say otherwise."""
        frame = super().frame(metadata)
        is_gemma = "gemma4" in (metadata[PREFIX + "model"], metadata.get(PREFIX + "pre"))
        return frame._replace(opening=Frame.part(self.vocabulary.bos)) if is_gemma else frame

    def _model(self) -> Any:
        from tokenizers.models import BPE

        ids = self.vocabulary.encodable()
        return BPE(ids, usable_merges(self._merges, ids), byte_fallback=True)

    def _pre_tokenizer(self) -> Any:
        from tokenizers import Regex, pre_tokenizers

        return pre_tokenizers.Split(Regex(self._word), "isolated")

    def encode(self, text: str, *, may_add_space: bool = True) -> list[int]:
        text = text.replace(" ", SPACE)
        if self.adds_space and may_add_space and not text.startswith(SPACE):
            text = SPACE + text
        return super().encode(text)

    def piece(self, token: int) -> bytes:
        return spelled(self.vocabulary.tokens[token])


class CharacterPairsByWord(CharacterPairs):
    """mmBERT's: every line starts with a space, and every space starts a word."""

    _word = rf"\n+|{SPACE}[^{SPACE}\n]*"

    def encode(self, text: str, *, may_add_space: bool = True) -> list[int]:
        return super().encode(_UNMARKED_LINE.sub(" ", text))


_BY_NAME = dict.fromkeys(("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small"), CharacterPairs)
_BY_NAME["mmbert"] = CharacterPairsByWord


def byte_or_character_pairs(metadata: Mapping[str, Any]) -> Scheme:
    """Both kinds can be filed under "gpt2", and then `tokenizer.ggml.pre` tells them apart."""
    return _BY_NAME.get(setting(metadata, PREFIX + "pre", str, ""), BytePairs)(metadata)
