"""Keeping an answer within a JSON Schema, through llguidance."""

import json
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

import numpy as np

from qcandle.errors import InputError
from qcandle.generation.options import Logits
from qcandle.generation.schema_limits import check_schema
from qcandle.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # how llguidance marks a token that is not text
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # or a model may pad for ever
MAX_SECONDS = 20
_STACK_BYTES = 240 << 20  # of addresses, not of memory; Windows allows less than 256 MB
_STACK_SIZE_LOCK = threading.Lock()


def _llguidance() -> Any:
    try:
        import llguidance
    except ModuleNotFoundError:
        raise InputError('a JSON Schema needs one more package: pip install "llguidance>=1.9"') from None
    return llguidance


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
    wrapper = _llguidance().TokenizerWrapper(_Vocabulary(tokenizer))
    return _llguidance().LLTokenizer(wrapper, eos_token=sorted(tokenizer._vocabulary.turn_ends))


def _with_deep_stack(action: Callable[[], Any]) -> Any:
    """A thread's usual stack is as small as 1 MB on some systems, and overflowing it ends the process."""
    outcome = Future[Any]()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="qcandle-schema", daemon=True).start()
        finally:
            threading.stack_size(usual)
    try:
        return outcome.result(MAX_SECONDS)
    except TimeoutError:
        raise ValueError(f"compiling it took more than {MAX_SECONDS} seconds") from None


def _compiled(tokenizer: Tokenizer, schema: Mapping[str, Any]) -> Any:
    matcher_class = _llguidance().LLMatcher
    vocabulary = _prepared(tokenizer)
    check_schema(schema)

    def compile_schema() -> Any:
        grammar = matcher_class.grammar_from_json_schema(json.dumps(dict(schema)), defaults=_LAYOUT)
        return matcher_class(vocabulary, grammar, log_level=0)

    try:
        return _with_deep_stack(compile_schema)
    except (TypeError, ValueError) as error:
        raise InputError(f"the JSON Schema cannot be used: {error}") from None


class SchemaConstraint:
    """Follows one answer. For several answers to one schema, `copy.copy` an unused one: they share the compiling."""

    def __init__(self, tokenizer: Tokenizer, schema: Mapping[str, Any]) -> None:
        self._matcher = _compiled(tokenizer, schema)
        self._is_shared = True
        self._allowed: bytes | None = None
        self._check()
        self.prepare()  # some schemas prove too complex only now

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the JSON Schema cannot be used: {self._matcher.get_error().splitlines()[0]}")

    def prepare(self) -> bytes:
        """Find which tokens may come next, as bits. It is the slow part, and lets other threads run."""
        if self._allowed is None:
            self._allowed = self._matcher.compute_bitmask()
        self._check()
        return self._allowed

    def mask(self, logits: Logits) -> None:
        allowed = np.unpackbits(np.frombuffer(self.prepare(), np.uint8), count=len(logits), bitorder="little")
        logits[allowed == 0] = -np.inf

    def advance(self, token: int) -> None:
        if self._is_shared:
            self._matcher = self._matcher.deep_copy()
            self._is_shared = False
        self._matcher.consume_token(token)
        self._allowed = None
        self._check()

    def close(self) -> None:
        """Free the tables of a finished answer, which can take hundreds of megabytes."""
        self._matcher = None
