"""Following one answer through a grammar, token by token."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

import numpy as np

from qcandle.errors import InputError
from qcandle.generation.options import Logits
from qcandle.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # how llguidance marks a token that is not text
MAX_SECONDS = 20
_MOST_ITEMS = 2_000_000  # of the parser, for one token: a tenth of a second. GBNF's characters need many
_STACK_BYTES = 240 << 20  # of addresses, not of memory; Windows allows less than 256 MB
_STACK_SIZE_LOCK = threading.Lock()


def _llguidance(subject: str) -> Any:
    try:
        import llguidance
    except ModuleNotFoundError:
        raise InputError(f'{subject} needs one more package: pip install "llguidance>=1.9"') from None
    return llguidance


def _name(text: str, token: int) -> bytes:
    """By which Lark can ask for a control token."""
    return (text if re.fullmatch(r"<[^<>\s]+>", text) and text.isprintable() else f"<{token}>").encode()


class _Vocabulary:
    """What llguidance needs of a tokenizer. Its encoder must add neither BOS nor a space."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer._vocabulary
        self.eos_token_id = min(vocabulary.turn_ends)
        pieces = (
            b"" if vocabulary.is_control(t) else tokenizer._piece(t, special=False) for t in range(len(tokenizer))
        )
        self.tokens = [piece or _SPECIAL + _name(vocabulary.tokens[token], token) for token, piece in enumerate(pieces)]
        self.special_token_ids = [token for token, piece in enumerate(self.tokens) if piece[:2] == _SPECIAL + b"<"]

    def __call__(self, text: str) -> list[int]:
        """Text that a grammar leaves no choice about gets these tokens, so `<tool_call>` must be the one it is."""
        if not isinstance(text, str):
            raise TypeError  # which is how llguidance learns that this takes text, not bytes
        tokenizer = self._tokenizer
        ids = []
        for index, stretch in enumerate(tokenizer._added.pattern.split(text)):
            if index % 2:
                ids.append(tokenizer._vocabulary.added[stretch])
            elif stretch:
                ids += tokenizer._scheme.encode(stretch, may_add_space=False)
        return ids


@lru_cache(maxsize=4)
def _prepared(tokenizer: Tokenizer) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)), eos_token=sorted(tokenizer._vocabulary.turn_ends))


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
            threading.Thread(target=run, name="qcandle-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    try:
        return outcome.result(MAX_SECONDS)
    except TimeoutError:
        raise ValueError(f"compiling it took more than {MAX_SECONDS} seconds") from None


class Constraint:
    """For several answers to one grammar, `copy.copy` an unused one: they share the compiling."""

    def __init__(self, tokenizer: Tokenizer, subject: str, write_grammar: Callable[[], str]) -> None:
        """`subject` is what errors call it."""
        llguidance = _llguidance(subject)
        if not tokenizer._vocabulary.turn_ends:
            raise InputError(f"{subject} needs an end-of-text token, and this model names none")
        vocabulary = _prepared(tokenizer)
        settings = {
            "log_level": 0,
            "limits": llguidance.LLParserLimits(step_max_items=_MOST_ITEMS, verbose_errors=False),
        }
        try:
            self._matcher = _with_deep_stack(lambda: llguidance.LLMatcher(vocabulary, write_grammar(), **settings))
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"{subject} cannot be used: {error}") from None
        self._subject = subject
        self._is_shared = True
        self._allowed: bytes | None = None
        self._check()
        self.prepare()  # some grammars prove too complex only now

    def _check(self) -> None:
        if self._matcher.is_error():
            first, *others = self._matcher.get_error().splitlines()
            causes = [line.removeprefix("error:") for line in others if line.startswith("error:")]  # in a pattern
            raise InputError(f"{self._subject} cannot be used: {first[:300]}{''.join(causes[:1])}")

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
