"""A call's arguments where they come one by one, as tags or as keywords, passed on as a JSON object."""

import re
from collections.abc import Mapping
from typing import Any

from qcandle.replies import schemas
from qcandle.replies.literals import WORDS, Emit, Literals, as_json, inside_quotes, literal
from qcandle.replies.reader import Mismatch, Reader, Reading
from qcandle.replies.schemas import Schema
from qcandle.replies.syntax import CDATA, HOLE, CallForm, Fields, leading_space, trailing_space

_KEY = re.compile(r"[\w.$@-]*")
_LONGEST_WORD = max(map(len, WORDS))


def _allows(options: list[Schema], value: Any) -> bool:
    kind = schemas.kind_of(value)
    kinds = (kind, "number") if kind == "integer" else (kind,)
    return any(option["type"] in kinds and option.get("const", value) == value for option in options)


def typed(text: str, options: list[Schema]) -> Any:
    """The value that a bare text stands for. Where a string would do too, it is one unless nothing is lost."""
    try:
        value = literal(text)
    except Mismatch:
        return text
    if isinstance(value, str):
        is_quoted = any(map(schemas.is_patterned, options)) or (_allows(options, value) and not _allows(options, text))
        return value if is_quoted else text
    if not _allows(options, text):
        return value
    is_respelled = schemas.kind_of(value) in ("integer", "number") and as_json(value) != text  # 3.10, or 007
    return value if _allows(options, value) and not is_respelled else text


class FieldsReader:
    """For one call."""

    def __init__(self, reader: Reader, form: CallForm, fields: Fields, schema: Mapping[str, Any], emit: Emit) -> None:
        self._reader = reader
        self._form = form
        self._fields = fields
        self._schema = schema
        self._emit = emit
        self._declared: dict[str, list[Any]] = {}
        for option in schemas.options(schema, schema):
            for key, part in schemas.properties(option).items():
                self._declared.setdefault(key, []).append(part)
        self._seen: set[str] = set()

    def read(self) -> Reading[None]:
        """Up to the end of the call's tail. Without a tail, the call may have been cut off between two arguments."""
        self._emit("{")
        while found := (yield from self._next_key()):
            key, key_end = found
            self._emit((", " if self._seen else "") + as_json(key) + ": ")
            self._seen.add(key)
            if self._fields.quote:
                yield from Literals(self._reader, self._fields.quote).value(self._emit, depth=2)
                yield from self._reader.take(self._fields.separator)
            else:
                yield from self._reader.take_exactly(trailing_space(key_end))
                if self._fields.has_cdata and (yield from self._reader.take_exactly(CDATA)):
                    yield from self._rest_of_cdata()
                else:
                    yield from self._bare_value(self._options(key, key_end))
        if not (yield from self._reader.take_start_of(self._form.tail)):
            raise Mismatch
        self._emit("}")

    def _next_key(self) -> Reading[tuple[str, str] | None]:
        """One that has not come yet, and the mark after it."""
        reader = self._reader
        start = reader.at
        if (yield from reader.take(self._fields.key_start)):
            yield from reader.spaces()
            key_at = reader.at
            for declared in [*self._declared, None]:
                reader.at = key_at
                if declared is not None and not (yield from reader.take_exactly(declared)):
                    continue
                key = declared or (yield from reader.run(_KEY))
                key_end = yield from reader.take_any(self._fields.key_ends.values())
                if key and key_end and key not in self._seen:
                    return key, key_end
        reader.at = start
        return None

    def _options(self, key: str, key_end: str) -> list[Schema]:
        options = schemas.options(
            {"anyOf": self._declared.get(key, [self._schema.get("additionalProperties")])}, self._schema
        )
        if self._fields.key_end("string") == self._fields.key_end("object"):
            return options
        is_string = key_end == self._fields.key_end("string")
        return [option for option in options if (option["type"] == "string") == is_string] or options

    def _rest_of_cdata(self) -> Reading[None]:
        reader = self._reader
        end = "]]>" + self._fields.value_end

        def write(text: str) -> None:
            self._emit(inside_quotes(reader.spelled(text)))

        self._emit('"')
        while (yield from reader.until(reader.initials([end]), write)):
            if (yield from reader.take(end)):
                self._emit('"')
                return
            write((yield from reader.character()))
        raise Mismatch

    def _bare_value(self, options: list[Schema]) -> Reading[None]:
        """A text that can only be a string is passed on as it comes, but for what may be the padding after it."""
        reader = self._reader
        padding = leading_space(self._fields.value_end)
        others = [option for option in options if option["type"] != "null"]
        streams = bool(others) and all(
            option["type"] == "string" and "const" not in option and not schemas.is_patterned(option)
            for option in others
        )
        start = sent = reader.at

        def send(end: int) -> None:
            nonlocal sent
            self._emit(('"' if sent == start else "") + inside_quotes(reader.spelled(reader.text[sent:end])))
            sent = end

        def send_what_is_certain(_: str) -> None:
            end = reader.at - len(padding)
            if streams and end > max(sent, start + _LONGEST_WORD):
                send(end)

        while (yield from reader.until(reader.initials([self._fields.value_end]), send_what_is_certain)):
            end = reader.at - len(padding) if reader.text.endswith(padding, start, reader.at) else reader.at
            if not (yield from self._value_ends()):
                reader.at += 1
            elif sent > start:
                send(end)
                self._emit('"')
                return
            else:
                self._emit(as_json(typed(reader.spelled(reader.text[start:end]), options)))
                return
        raise Mismatch

    def _value_ends(self) -> Reading[bool]:
        """Nothing is escaped between tags. So a closing tag counts only if the rest of a call follows it."""
        reader = self._reader
        start = reader.at
        is_closed = yield from reader.take(self._fields.value_end)
        end = reader.at
        if is_closed:
            has_ended = bool((yield from self._next_key())) or (yield from self._call_ends())
        else:  # a model may forget the tag, and begin a line with its next argument
            found = (yield from self._next_key()) if reader.text[start - 1] == "\n" else None
            has_ended = found is not None and found[0] in self._declared
        reader.at = end if has_ended else start
        return has_ended

    def _call_ends(self) -> Reading[bool]:
        """Even a whole tail is part of the value, if the call ends again after it and before any other begins."""
        reader = self._reader
        if not (yield from reader.take_start_of(self._form.tail)):
            return False
        lead = HOLE.split(self._form.head)[0]
        marks = (self._fields.value_end, lead, lead.strip().rpartition("\n")[2])
        while (yield from reader.until(reader.initials(marks))):
            found = yield from reader.take_any(marks)
            if found is None:
                reader.at += 1
            elif found != self._fields.value_end:
                return True
            elif (yield from self._next_key()) or (yield from reader.take_start_of(self._form.tail)):
                return False
        return True
