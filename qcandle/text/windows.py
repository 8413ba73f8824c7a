"""Working through a long text a window at a time.

The libraries take some 200 bytes for each character, fail on a word of megabytes, and hold the GIL for a whole call.
"""

import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from qcandle.once import no_fork

WINDOW = 16384  # characters
MARGIN = 1024  # how far back from a window's end the text that follows may still change how letters merge
_MOST_MARKS = 32  # on one letter; Unicode's stream-safe format allows 30


def encode_in_windows(
    text: str, encode: Callable[[str], list[int]], encode_start: Callable[[str], tuple[list[int], int]]
) -> list[int]:
    """`encode_start` gives the ids that nothing after a window can change, and how many characters they cover."""
    ids: list[int] = []
    position = 0
    while len(text) - position > WINDOW:
        settled, length = encode_start(text[position : position + WINDOW])
        ids += settled
        position += length
    ids += encode(text[position:])
    return ids


def _joins_backwards(character: str) -> bool:
    is_hangul_vowel_or_final = "\u1160" <= character <= "\u11ff"
    return is_hangul_vowel_or_final or unicodedata.category(character).startswith("M")


def _between_letters(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > WINDOW:
        limit = start + WINDOW
        end = next((cut for cut in range(limit, limit - _MOST_MARKS, -1) if not _joins_backwards(text[cut])), limit)
        yield text[start:end]
        start = end
    yield text[start:]


def normalized(text: str, normalizer: Any) -> str:
    return "".join(map(normalizer.normalize_str, _between_letters(text)))


def composed(text: str) -> str:
    """In Unicode's form NFC. Python's own takes quadratic time over a run of marks."""
    if text.isascii():
        return text
    with no_fork:
        from tokenizers.normalizers import NFC

    return normalized(text, NFC())
