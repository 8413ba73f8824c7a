"""Tool calls in any of a model's forms. Only a call to a tool that is on offer is one."""

import os
import re
from collections.abc import Mapping
from typing import Any

from qcandle.replies.events import CallArguments, CallEnd, CallStart, Event
from qcandle.replies.fields import FieldsReader
from qcandle.replies.literals import Literals, as_json, literal
from qcandle.replies.reader import Mismatch, Reader, Reading
from qcandle.replies.syntax import HOLE, ID, INDEX, NAME, CallForm, CallObject

Schemas = Mapping[str, Mapping[str, Any]]  # of the tools' arguments, by name

_LABEL = re.compile(r"[\w-]*")
_ID_LENGTH = 9  # Mistral's templates insist on it


class CallReader:
    def __init__(self, reader: Reader, tools: Schemas, events: list[Event], *, is_single: bool = False) -> None:
        self._reader = reader
        self._tools = tools
        self._names = sorted(tools, key=len, reverse=True)
        self._events = events
        self._is_single = is_single
        self._begun = 0
        self._broken_until = 0  # the text of a broken call is content, and no other call begins inside it
        self.made = 0

    @property
    def has_all(self) -> bool:
        return self._is_single and self.made > 0

    def read(self, form: CallForm) -> Reading[bool]:
        """As many calls as follow one another."""
        reader = self._reader
        end = reader.at
        made = self.made
        if end < self._broken_until or not (yield from reader.take(form.opening)):
            return False
        while (yield from self._try_call(form)):
            if self.has_all:
                return True
            end = reader.at
            yield from reader.take(";" if form.separator is None else form.separator)  # as Llama does
        reader.at = end
        if self.made > made:
            yield from reader.take_start_of(form.closing)
        return self.made > made

    def read_alone(self, form: CallForm) -> Reading[bool]:
        """Calls that are all the rest of the reply. Nothing is passed on until that is known."""
        reader = self._reader
        start = reader.at
        trial = CallReader(reader, self._tools, [])
        is_alone = False
        if (yield from trial.read(form)):
            yield from reader.spaces()
            is_alone = not (yield from reader.peek())
        reader.at = start
        return is_alone and (yield from self.read(form))

    def _try_call(self, form: CallForm) -> Reading[bool]:
        begun = self._begun
        try:
            yield from self._object(form, form.as_object) if form.as_object else self._named(form)
        except Mismatch:
            if self._begun > begun:
                self._broken_until = self._reader.at
            return False
        self._events.append(CallEnd(begun))
        self.made += 1
        return True

    def _begin(self, name: str) -> None:
        self._events.append(CallStart(self._begun, os.urandom(_ID_LENGTH).hex()[:_ID_LENGTH], name))
        self._begun += 1

    def _emit(self, text: str) -> None:
        if text:
            self._events.append(CallArguments(self._begun - 1, text))

    def _name(self) -> Reading[str]:
        reader = self._reader
        yield from reader.spaces()
        for name in self._names:
            if (yield from reader.take_exactly(name)):
                if (yield from reader.run(_LABEL)):
                    break
                return name
        raise Mismatch

    def _named(self, form: CallForm) -> Reading[None]:
        """A call whose name stands before its arguments."""
        reader = self._reader
        name = ""
        for part in HOLE.split(form.head):
            if part == NAME:
                name = yield from self._name()
            elif part in (ID, INDEX):
                yield from reader.run(_LABEL)
            else:
                yield from reader.expect(part)
        if form.fields:
            self._begin(name)
            yield from FieldsReader(reader, form, form.fields, self._tools[name], self._emit).read()
            return
        if not (yield from self._arguments(name)):
            raise Mismatch
        yield from reader.take_start_of(form.tail)

    def _arguments(self, name: str) -> Reading[bool]:
        yield from self._reader.spaces()
        if (yield from self._reader.peek()) != "{":
            return False
        self._begin(name)
        yield from Literals(self._reader).value(self._emit)
        return True

    def _object(self, form: CallForm, keys: CallObject) -> Reading[None]:
        """A call that is one object. Its arguments are passed on as they come, if its name has come before them."""
        reader = self._reader
        literals = Literals(reader)
        yield from reader.expect(keys.before + "{")
        name = ""
        arguments: Any = {} if form.is_marked else None  # unmarked, {"name": "weather"} may well be an answer
        begun = self._begun
        while True:
            key = yield from literals.key()
            if key in (keys.name_key, "name") and not name:
                yield from reader.expect('"')
                name = yield from self._name()
                yield from reader.expect('"')
            elif key in (keys.arguments_key, "arguments", "parameters") and self._begun == begun:
                if not (name and (yield from self._arguments(name))):
                    arguments = yield from literals.whole_value()
            elif form.is_marked or key in ("type", "id"):
                yield from literals.whole_value()
            else:
                raise Mismatch
            if not (yield from reader.take(",")):
                break
        is_closed = yield from reader.take("}")
        if self._begun == begun:
            arguments = literal(arguments) if isinstance(arguments, str) else arguments
            if not (name and is_closed and isinstance(arguments, dict)):
                raise Mismatch
            self._begin(name)
            self._emit(as_json(arguments))
        yield from reader.take_start_of(keys.after)
