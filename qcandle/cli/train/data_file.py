"""A file of training data. Its lines are checked as it is read, so that a bad one costs no download."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qcandle.cli import console, json_lines
from qcandle.errors import InputError, QcandleError
from qcandle.progress import Progress
from qcandle.training.data import FIELDS, Encoder, Entry, checked_entry
from qcandle.training.descent import Descent
from qcandle.training.examples import Lesson

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_OPENS_AN_ENTRY = re.compile(rb'\{\s*"(text|messages|prompt|completion)"\s*:')
_WINDOW = 64  # llm.c's
_LINES_NAMED = 5


def _is_object(line: bytes) -> bool:
    """Or was meant to be one, so that its fault is named, and the file is not learned as text."""
    if _OPENS_AN_ENTRY.match(line):
        return True
    try:
        json_lines.parsed(line, FIELDS)
    except InputError:
        return False
    return True


class DataFile:
    """It is JSON Lines if its name says so, or its first line is an object. Any other is plain text."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file, so a run could not go on from it")
        self._path = path
        lines = json_lines.read_lines(path)
        if not lines:
            raise InputError(f"{path} is empty")
        opening = next(iter(lines.values()))
        self.is_plain_text = path.suffix.lower() not in _JSON_SUFFIXES and not _is_object(opening)
        self._text = console.read_text(path) if self.is_plain_text else ""
        self._entries: dict[int, Entry] = {}
        if self.is_plain_text:
            return
        if opening.decode("utf-8-sig", "replace").lstrip().startswith("["):
            raise InputError(f"{path} begins with an array; it must be JSON Lines, with one object on each line")
        for number, line in lines.items():
            with self._naming(number):
                self._entries[number] = checked_entry(json_lines.parsed(line, FIELDS))

    @contextmanager
    def _naming(self, number: int) -> Iterator[None]:
        try:
            yield
        except QcandleError as error:
            raise InputError(f"{self._path}, line {number}: {error}") from None

    def examples(
        self, descent: Descent, encoder: Encoder, length: int | None, progress: Progress
    ) -> list[list[Lesson]]:
        context_length = descent.context_length
        if length and length > context_length:
            raise InputError(f"--length is {length}, but the context holds {context_length}")
        if not self.is_plain_text:
            return self._those_that_fit(descent, encoder, length or context_length, progress)
        ids = encoder.tokens(self._text, progress)
        if len(ids) < 2:
            raise InputError(f"{self._path} is too short: it takes two tokens, one to read and one to predict")
        return [[descent.checked(window)] for window in encoder.windows(ids, length or min(_WINDOW, context_length))]

    def _those_that_fit(
        self, descent: Descent, encoder: Encoder, length: int, progress: Progress
    ) -> list[list[Lesson]]:
        examples = []
        overlong = []
        for number, entry in self._entries.items():
            with self._naming(number):
                lessons = encoder.lessons(entry)
                if any(lesson.length > length for lesson in lessons):
                    overlong.append(number)
                else:
                    examples.append([descent.checked(lesson) for lesson in lessons])
            progress("data", len(examples) + len(overlong), len(self._entries))
        if not examples:
            raise InputError(f"every example in {self._path} is longer than {length} tokens")
        if overlong:
            named = ", ".join(map(str, overlong[:_LINES_NAMED])) + (" and more" if overlong[_LINES_NAMED:] else "")
            count = f"{len(overlong)} of the {len(self._entries)} examples in {self._path}"
            where = f"lines {named}" if overlong[1:] else f"line {named}"
            console.notice(f"warning: left out {count}, as over {length} tokens: {where}")
        return examples
