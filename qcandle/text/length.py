"""Refusing a text that is far too long for the context, without tokenizing all of it."""

from qcandle.errors import InputError
from qcandle.text.tokenizer import Tokenizer

_SLICE = 1 << 15  # characters
_TOKENS_AT_A_CUT = 256  # more than cutting a word or a control token in two can add


def far_too_many(tokenizer: Tokenizer, max_length: int, text: str) -> int | None:
    """A count of tokens that the text exceeds, if it is over twice too long."""
    most = 2 * max_length
    if len(text) <= max(most, _SLICE):
        return None
    count = 0
    for start in range(0, len(text), _SLICE):
        ids = tokenizer.encode(text[start : start + _SLICE], add_special=False, parse_special=True)
        count += len(ids) - _TOKENS_AT_A_CUT
        if count > most:
            return count
    return None


def check_length(tokenizer: Tokenizer, max_length: int, text: str) -> None:
    """A text that is not twice too long passes, and the caller's error then has its exact length."""
    if count := far_too_many(tokenizer, max_length, text):
        raise InputError(f"the prompt has more than {count} tokens, but the context holds {max_length}")
