"""A smaller model as a drafter. It reads the same text in a context of its own."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import InputError
from qcandle.runtime.context import CHUNK, Context, Feed, shared_length, step
from qcandle.runtime.runner import Runner
from qcandle.text.vocabulary import listed

_NORMAL = 1  # a token's type


def _words(metadata: Mapping[str, Any]) -> dict[int, str]:
    """The sizes of one family differ in their padding, and in the names of their spare control tokens."""
    tokens = listed(metadata, "tokens", {str}, [])
    types = listed(metadata, "token_type", {int}, [_NORMAL] * len(tokens))
    return {token: text for token, (text, kind) in enumerate(zip(tokens, types, strict=False)) if kind == _NORMAL}


def check_vocabulary(model: Mapping[str, Any], draft: Mapping[str, Any]) -> None:
    ours, theirs = _words(model), _words(draft)
    if ours != theirs:
        token = min(token for token, _ in ours.items() ^ theirs.items())
        first, second = (repr(words[token]) if token in words else "not a word" for words in (ours, theirs))
        raise InputError(
            f"a draft must have the model's vocabulary, but token {token} is {first} in the model and {second} in it"
        )


class DraftModel:
    def __init__(self, runner: Runner, vocabulary_size: int, max_length: int) -> None:
        """The size and the length are those of the model that it drafts for."""
        self._context = Context(runner, min(max_length, runner.config.context_length))
        self._own_size = runner.vocabulary_size
        self._size = vocabulary_size

    def logits(self, text: list[int], most: int) -> NDArray[np.float32] | None:
        context = self._context
        sequence = context._sequence
        if len(text) + most > context.max_length:
            return None
        if self._own_size < self._size and max(text) >= self._own_size:
            text = [min(token, self._own_size - 1) for token in text]
        if shared_length(sequence.tokens, text) == len(context):
            for token in text[len(context) : -1]:
                if not sequence.confirm(token):
                    break
        unread = context._keep_prefix(text[:-1]) + text[-1:]
        while len(unread) > (size := sequence.step_size(CHUNK)):
            step([Feed(context, unread[:size], outputs=0)])
            del unread[:size]
        return self._fitted(step([Feed(context, unread, outputs=1)])[0])

    def logits_after(self, guess: int) -> NDArray[np.float32]:
        return self._fitted(step([Feed(self._context, [min(guess, self._own_size - 1)], outputs=1, guessed=1)])[0])

    def _fitted(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        if self._own_size >= self._size:
            return logits[: self._size]
        return np.concatenate([logits, np.full(self._size - self._own_size, -np.inf, np.float32)])

    def rehearse(self) -> None:
        self._context._rehearse()

    def copy(self) -> Self:
        twin = copy(self)
        twin._context = self._context.copy()
        return twin
