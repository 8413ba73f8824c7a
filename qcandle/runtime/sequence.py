"""A text's tokens and its cache, kept in agreement whatever interrupts a step."""

from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from qcandle.backends.interface import Cache


class _Checkpoint(NamedTuple):
    length: int = 0
    state: NDArray[Any] | float = 0.0


class TokenSequence:
    """A step is `begin`, the device's work, and `commit`. If it never commits, the next `rollback` undoes it.

    Keys and values can go back to any position. A recurrent state can only go back to the checkpoint, so the cache
    may then be behind the tokens, and must read the rest again.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.tokens: list[int] = []
        self.cached = 0  # so many of the tokens are in the cache
        self.changes = 0
        self._guesses: list[int] = []  # that the cache has read after the tokens
        self._checkpoint = _Checkpoint()
        self._is_in_step = False

    @property
    def is_recurrent(self) -> bool:
        return bool(self.cache.state.size)

    def begin(self) -> None:
        self._is_in_step = True

    def commit(self, ids: list[int], guesses: list[int]) -> None:
        """The cache has read the ids and then the guesses, from position `cached` on."""
        if self.cached == len(self.tokens):
            self.tokens += ids
            self.changes += 1
        self.cached += len(ids)
        self._guesses = guesses[:]
        self._is_in_step = False

    def confirm(self, token: int) -> bool:
        """If it is the next of the last step's guesses, it joins the tokens."""
        if self._guesses[:1] != [token]:
            return False
        self.tokens.append(self._guesses.pop(0))
        self.cached += 1
        return True

    def rollback(self) -> None:
        """Take out of the cache all that is not among the tokens."""
        self._guesses = []
        if self.is_recurrent and (self._is_in_step or self.cached > len(self.tokens)):
            self._is_in_step = True  # since this too can be interrupted
            if self._checkpoint.length > len(self.tokens):
                self._checkpoint = _Checkpoint()
            self.cached, self.cache.state[:] = self._checkpoint
        self.cached = min(self.cached, len(self.tokens))
        self._is_in_step = False

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        self.changes += 1
        self.rollback()

    def set_checkpoint(self) -> None:
        if self.is_recurrent:
            self._checkpoint = _Checkpoint(self.cached, self.cache.state.copy())

    def copy(self) -> Self:
        self.rollback()
        twin = type(self)(self.cache.copy())
        twin.tokens = self.tokens[:]
        twin.cached = self.cached
        twin._checkpoint = self._checkpoint
        return twin
