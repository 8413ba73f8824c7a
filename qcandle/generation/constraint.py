"""Keeping an answer within a JSON Schema, through llguidance."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np

from qcandle.errors import InputError
from qcandle.generation.options import Logits
from qcandle.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # how llguidance marks a token that is not text
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # or a model may pad for ever


class _Vocabulary:
    """What llguidance needs of a tokenizer. Its encoder must add neither BOS nor a space."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer._vocabulary.turn_ends)
        pieces = (tokenizer._piece(token, special=False) for token in range(len(tokenizer)))
        self.tokens = [piece or _SPECIAL + b"<%d>" % token for token, piece in enumerate(pieces)]
        self.special_token_ids = [token for token, piece in enumerate(self.tokens) if piece[:2] == _SPECIAL + b"<"]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError  # which is how llguidance learns that this takes text, not bytes
        return self._tokenizer._scheme.encode(text, may_add_space=False)


@lru_cache(maxsize=2)
def _prepared(tokenizer: Tokenizer) -> Any:
    if not tokenizer._vocabulary.turn_ends:
        raise InputError("a JSON Schema needs an end-of-text token, and this model names none")
    wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
    return llguidance.LLTokenizer(wrapper, eos_token=sorted(tokenizer._vocabulary.turn_ends))


class SchemaConstraint:
    def __init__(self, tokenizer: Tokenizer, schema: Mapping[str, Any]) -> None:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(dict(schema)), defaults=_LAYOUT)  # type: ignore[arg-type]
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the JSON Schema cannot be used: {error}") from None
        self._matcher = llguidance.LLMatcher(_prepared(tokenizer), grammar, log_level=0)
        self._size = len(tokenizer)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the JSON Schema cannot be used: {self._matcher.get_error().splitlines()[0]}")

    def mask(self, logits: Logits) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
