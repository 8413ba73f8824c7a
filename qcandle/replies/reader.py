"""Reading a text that is still being written.

Each step is a generator that yields when it needs more text, so a parser that is made of them reads like one of a whole
text. A control token is held as one lone surrogate, which no decoded text can have.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from qcandle.replies.syntax import atoms

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

_FIRST_SYMBOL = 0xD800
_LAST_SYMBOL = 0xDFFF
_SYMBOL = re.compile(f"[{chr(_FIRST_SYMBOL)}-{chr(_LAST_SYMBOL)}]")
_SPACES = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not what it began like."""


def without_controls(text: str) -> str:
    return _SYMBOL.sub("", text)


class Reader:
    def __init__(self, controls: re.Pattern[str]) -> None:
        self.text = ""
        self.at = 0
        self.has_ended = False
        self._controls = controls
        self._symbols: dict[str, str] = {}
        self._spellings: dict[int, str] = {}
        self._marks: dict[str, list[str]] = {}

    def symbol(self, control: str) -> str:
        if control not in self._symbols:
            code = min(_FIRST_SYMBOL + len(self._symbols), _LAST_SYMBOL)
            self._symbols[control] = chr(code)
            self._spellings[code] = control
        return self._symbols[control]

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)

    def atoms_of(self, mark: str) -> list[str]:
        """As they stand in the text, without white space."""
        if mark not in self._marks:
            solid = [atom for atom in atoms(mark, self._controls) if not atom.isspace()]
            self._marks[mark] = [self.symbol(atom) if self._controls.fullmatch(atom) else atom for atom in solid]
        return self._marks[mark]

    def initials(self, marks: Iterable[str]) -> re.Pattern[str]:
        """Finds the places where one of the marks may begin."""
        characters = sorted({atom[0] for mark in marks for atom in self.atoms_of(mark)[:1]})
        return re.compile("|".join(map(re.escape, characters)) or "(?!)")

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        return self.text[self.at : self.at + 1]

    def character(self) -> Reading[str]:
        found = yield from self.peek()
        self.at += len(found)
        return found

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """As many as there are. The pattern is a class of them with a star."""
        start = self.at
        while (yield from self.peek()) and (found := characters.match(self.text, self.at)) and found[0]:
            self.at = found.end()
        return self.text[start : self.at]

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def until(self, initials: re.Pattern[str], emit: Callable[[str], object] = len) -> Reading[bool]:
        """Pass the text on as it comes, up to one of those characters. False if it ends first."""
        while (yield from self.peek()):
            found = initials.search(self.text, self.at)
            start, self.at = self.at, found.start() if found else len(self.text)
            emit(self.text[start : self.at])
            if found:
                return True
        return False

    # Each of the rest moves on only if it finds something.

    def take_exactly(self, text: str) -> Reading[bool]:
        while not self.text.startswith(text, self.at):
            if self.has_ended or not text.startswith(self.text[self.at : self.at + len(text)]):
                return False
            yield
        self.at += len(text)
        return True

    def take_start_of(self, mark: str) -> Reading[int]:
        """How many of its atoms are there, with any white space before each."""
        wanted = self.atoms_of(mark)
        for count, atom in enumerate(wanted):
            start = self.at
            yield from self.spaces()
            if not (yield from self.take_exactly(atom)):
                self.at = start
                return count
        return len(wanted)

    def take(self, mark: str) -> Reading[bool]:
        start = self.at
        if (yield from self.take_start_of(mark)) == len(self.atoms_of(mark)):
            return True
        self.at = start
        return False

    def take_any(self, marks: Iterable[str]) -> Reading[str | None]:
        for mark in marks:
            if self.atoms_of(mark) and (yield from self.take(mark)):
                return mark
        return None

    def expect(self, mark: str) -> Reading[None]:
        if not (yield from self.take(mark)):
            raise Mismatch
