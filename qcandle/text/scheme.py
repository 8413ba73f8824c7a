"""What every kind of vocabulary does, and the part that those built on the `tokenizers` library share."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

from qcandle.errors import FormatError
from qcandle.files.values import setting
from qcandle.once import built_once
from qcandle.text.vocabulary import PREFIX, Vocabulary
from qcandle.text.windows import MARGIN, encode_in_windows

_OPEN_WORDS = 4  # at a window's end, which may be split otherwise once the text goes on


class Frame(NamedTuple):
    """The tokens that go around a text. Each part has one or none."""

    opening: list[int]
    closing: list[int]
    reopening: list[int]  # before the second text of a pair

    @staticmethod
    def part(token: int | None) -> list[int]:
        return [] if token is None else [token]


class Scheme(ABC):
    """Plain text to ids, and an id to bytes. Special tokens are the `Tokenizer`'s business."""

    vocabulary: Vocabulary
    adds_space = False  # before a text, so decoding drops one
    adds_bos = False  # this and the next two, unless the file says otherwise
    adds_eos = False
    space_after_special = True  # where it adds one before a text

    def frame(self, metadata: Mapping[str, Any]) -> Frame:
        def part(name: str, token: int | None, default: bool) -> list[int]:
            return Frame.part(token) if setting(metadata, f"{PREFIX}add_{name}_token", bool, default) else []

        vocabulary = self.vocabulary
        separator = vocabulary.eos if vocabulary.separator is None else vocabulary.separator
        opening = part("bos", vocabulary.bos, self.adds_bos)
        closing = part("eos", vocabulary.eos, self.adds_eos)
        return Frame(opening, closing, part("sep", separator, True))

    @abstractmethod
    def encode(self, text: str, *, may_add_space: bool = True) -> list[int]: ...

    @abstractmethod
    def piece(self, token: int) -> bytes: ...

    def literal(self, token: int) -> bytes:
        """Of a token that is matched whole, and never merged."""
        return self.vocabulary.tokens[token].encode("utf-8", "surrogateescape")


class WordByWord(Scheme):
    """The library cuts a text into words, and encodes each alone."""

    @abstractmethod
    def _model(self) -> Any: ...

    @abstractmethod
    def _pre_tokenizer(self) -> Any: ...

    @built_once
    def _encoder(self) -> Any:
        from tokenizers import Tokenizer

        try:
            encoder = Tokenizer(self._model())
        except Exception as error:  # the library has no class of its own
            raise FormatError(f"the file's vocabulary cannot be used: {error}") from None
        encoder.pre_tokenizer = self._pre_tokenizer()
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
