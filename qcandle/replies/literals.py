"""A value in JSON, in Python or in Gemma's mixture of them, passed on as JSON while it is read."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from qcandle.replies.reader import Mismatch, Reader, Reading
from qcandle.text.nesting import MAX_DEPTH

Emit = Callable[[str], object]

WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_WORD = re.compile(r"[\w.+$@-]*")
_QUOTES = ('"""', "'''", '"', "'")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_NO_CONTROLS = re.compile("((?!))")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def inside_quotes(text: str) -> str:
    return as_json(text)[1:-1]


def _scalar(word: str) -> bool | float | None:
    if word in WORDS:
        return WORDS[word]
    try:
        number = int(word) if word.lstrip("+-").isdigit() else float(word)
    except ValueError:
        raise Mismatch from None
    if isinstance(number, float) and not math.isfinite(number):
        raise Mismatch
    return number


class Literals:
    def __init__(self, reader: Reader, raw_quote: str = "") -> None:
        """Between two of `raw_quote`, a backslash is only a backslash."""
        self._reader = reader
        self._raw_quote = "" if raw_quote in _QUOTES else "".join(reader.atoms_of(raw_quote))
        self._bare_key = re.compile(r"[^:{}\[\],\n]*") if self._raw_quote else _WORD  # Gemma quotes no key

    def value(self, emit: Emit, depth: int = 1) -> Reading[None]:
        reader = self._reader
        if depth > MAX_DEPTH:
            raise Mismatch
        if (yield from reader.take("{")):
            yield from self._items(emit, "{}", "}", lambda: self._member(emit, depth))
        elif bracket := (yield from reader.take_any("[(")):
            yield from self._items(emit, "[]", "]" if bracket == "[" else ")", lambda: self.value(emit, depth + 1))
        elif not (yield from self._string(emit)):
            emit(as_json(_scalar((yield from reader.run(_WORD)))))

    def whole_value(self) -> Reading[Any]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return json.loads("".join(pieces))

    def key(self) -> Reading[str]:
        """With its colon."""
        pieces: list[str] = []
        is_quoted = yield from self._string(pieces.append)
        key: str = json.loads("".join(pieces)) if is_quoted else (yield from self._reader.run(self._bare_key))
        key = key if is_quoted else self._reader.spelled(key).rstrip()
        if not (is_quoted or key):
            raise Mismatch
        yield from self._reader.expect(":")
        return key

    def _member(self, emit: Emit, depth: int) -> Reading[None]:
        emit(as_json((yield from self.key())) + ": ")
        yield from self.value(emit, depth + 1)

    def _items(self, emit: Emit, brackets: str, end: str, item: Callable[[], Reading[None]]) -> Reading[None]:
        emit(brackets[0])
        comma = ""
        while not (yield from self._reader.take(end)):
            emit(comma)
            yield from item()
            comma = ", "
            if not (yield from self._reader.take(",")):
                yield from self._reader.expect(end)
                break
        emit(brackets[1])

    def _string(self, emit: Emit) -> Reading[bool]:
        reader = self._reader
        yield from reader.spaces()
        for quote in filter(None, (self._raw_quote, *_QUOTES)):
            if (yield from reader.take_exactly(quote)):
                break
        else:
            return False

        def write(text: str) -> None:
            emit(inside_quotes(reader.spelled(text)))

        emit('"')
        special = re.compile(re.escape(quote[0]) + ("" if quote == self._raw_quote else r"|\\"))
        while (yield from reader.until(special, write)):
            if (yield from reader.take_exactly(quote)):
                emit('"')
                return True
            character = yield from reader.character()
            write((yield from self._escaped()) if character == "\\" else character)
        raise Mismatch

    def _escaped(self) -> Reading[str]:
        letter = yield from self._reader.character()
        if letter not in _HEX_DIGITS:
            return _ESCAPES.get(letter, "\\" + letter)
        start = self._reader.at
        code = yield from self._code(_HEX_DIGITS[letter])
        if code is None:  # as in C:\users
            self._reader.at = start
            return "\\" + letter
        if 0xD800 <= code < 0xDC00 and (yield from self._reader.take_exactly("\\u")):
            low = (yield from self._code(4)) or 0
            code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00) if 0xDC00 <= low < 0xE000 else code
        return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)

    def _code(self, count: int) -> Reading[int | None]:
        digits = ""
        for _ in range(count):
            digits += yield from self._reader.character()
        return int(digits, 16) if re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) else None


def literal(text: str) -> Any:
    """The value that is the whole of this text, or else `Mismatch`."""
    reader = Reader(_NO_CONTROLS)
    reader.text = text.strip()
    reader.has_ended = True
    pieces: list[str] = []
    next(Literals(reader).value(pieces.append), None)  # it never waits, since the text has ended
    if reader.at < len(reader.text):
        raise Mismatch
    return json.loads("".join(pieces))
