"""The grammar of calls to a request's tools, in the model's own form."""

from collections.abc import Mapping, Sequence
from typing import Any

from qcandle.errors import InputError
from qcandle.generation.constraints.lark import ANY_TEXT, Lark, one_of, optional, quoted
from qcandle.generation.constraints.schemas import arguments_schema, referring_to
from qcandle.generation.tools import Tools
from qcandle.replies import schemas
from qcandle.replies.literals import as_json
from qcandle.replies.schemas import Schema
from qcandle.replies.syntax import CallForm, Fields, leading_space

_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_DEEPEST = 3
_IN_PYTHON = {"null": ["None"], "boolean": ["True", "False"]}


class CallGrammar:
    def __init__(self, lark: Lark, tools: Tools) -> None:
        self._lark = lark
        self._is_parallel = tools.is_parallel
        self._schemas = {name: arguments_schema(parameters) for name, parameters in tools.schemas.items()}
        self._as_json: dict[str, str] = {}  # rules that forms share

    def calls(self, form: CallForm, written: str = "") -> str:
        """One or more. `written` is a start of the first that the rule before has."""
        lark = self._lark
        if form.as_object and form.lead.startswith("{"):
            return one_of(self._whole_object(form, name) for name in self._schemas)
        rests = {name: lark.rule(self._after_head(form, name)) for name in self._schemas}

        def each(head: str) -> str:
            return lark.rule(one_of(f"{lark.mark(head, name)} {rest}" for name, rest in rests.items()))

        first = each((form.opening + form.head).lstrip().removeprefix(written) if written else form.opening + form.head)
        more = f"{each(form.separator + form.head)}*" if self._is_parallel and form.separator is not None else ""
        return f"{first} {more} {lark.mark(form.closing)}"

    def _whole_object(self, form: CallForm, name: str) -> str:
        """Llama's call has no mark. As a schema, it can share its first brace with an answer in JSON."""
        assert form.as_object
        members = {form.as_object.name_key: {"const": name}, form.as_object.arguments_key: {"$ref": "#"}}
        call = {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
        return self._lark.json(referring_to(self._schemas[name], call))

    def _after_head(self, form: CallForm, name: str) -> str:
        schema = self._schemas[name]
        if form.fields:
            arguments = _FieldGrammar(self._lark, form.fields, schema).arguments()
        else:
            arguments = self._as_json[name] = self._as_json.get(name) or self._lark.json(schema)
        return f"{arguments} {self._lark.mark(form.tail, name)}"


class _FieldGrammar:
    """Arguments come in the order of their schema, as they do in JSON."""

    def __init__(self, lark: Lark, fields: Fields, root: Schema, depth: int = 0) -> None:
        self._lark = lark
        self._fields = fields
        self._root = root
        self._depth = depth

    def arguments(self) -> str:
        objects = [option for option in schemas.options(self._root, self._root) if option["type"] == "object"]
        if not objects:
            raise InputError("a tool's parameters must be an object")
        choices = [self._members(option) for option in objects]
        either = one_of(filter(None, choices)) if any(choices) else ""
        return either if all(choices) else optional(either)

    def _members(self, option: Schema) -> str:
        required = option.get("required") or ()
        named = dict.fromkeys(required, True) | dict(schemas.properties(option))
        ordered = [*schemas.properties(option), *(key for key in required if key not in schemas.properties(option))]
        ordered = sorted(ordered, key=str.lower) if self._fields.is_sorted else ordered
        separator = self._lark.mark(self._fields.separator)
        if not ordered:
            values = option.get("additionalProperties", False)
            free = "" if values is False else self._field(None, values)
            return optional(f"{free} ({separator} {free})*") if free else ""

        # Built from the last. `later` follows some argument, so each of its own has a separator. `first` follows none.
        first = later = ""
        for key in reversed(ordered):
            if not (field := self._field(key, named[key])):
                continue
            if key in required:
                first = f"{field} {later}"
                later = self._lark.rule(f"{separator} {field} {later}")
            else:
                first = f"({field} {later} | {first})" if first else optional(f"{field} {later}")
                later = self._lark.rule(f"({separator} {field})? {later}")
            first = self._lark.rule(first)
        return first

    def _field(self, key: str | None, schema: Any) -> str:
        if schema is False:
            return ""
        lark = self._lark
        by_key_end: dict[str, list[Schema]] = {}
        for option in schemas.options(schema, self._root):
            by_key_end.setdefault(self._fields.key_end(option["type"]), []).append(option)
        start = f"{lark.mark(self._fields.key_start)} {_FREE_KEY if key is None else quoted(key)}"
        values = (f"{lark.mark(key_end)} {self._value(options)}" for key_end, options in by_key_end.items())
        return lark.rule(f"{start} {one_of(values)}")

    def _value(self, options: Sequence[Schema]) -> str:
        """With its end."""
        lark = self._lark
        quote = self._fields.quote
        is_raw = quote not in ('"', "'")
        opening = lark.mark(quote)
        end = lark.mark(self._fields.value_end)
        choices = []
        as_json_schema = []
        for option in options:
            kind = option["type"]
            if kind == "string" and is_raw and "const" in option:
                choices.append(f"{opening} {quoted(option['const']) if option['const'] else ''} {opening} {end}")
            elif kind == "string" and is_raw and not schemas.is_patterned(option):
                choices.append(f"{opening} {self._raw_string(option, quote or self._fields.value_end)}")
            elif quote and is_raw and (nested := self._nested(option)):
                choices.append(nested)
            elif "const" in option:
                choices.append(f"{quoted(as_json(option['const']))} {end}")
            else:
                as_json_schema.append(option)
                choices += [f"{quoted(word)} {end}" for word in _IN_PYTHON.get(kind, [])]
        if as_json_schema:
            choices.append(f"{lark.json(referring_to(self._root, {'anyOf': as_json_schema}))} {end}")
        return one_of(choices)

    def _nested(self, option: Schema) -> str:
        """Gemma writes lists and objects as it writes arguments. Those that are unusual or deep are left to JSON."""
        if self._depth == _DEEPEST or not option.keys().isdisjoint(("const", "prefixItems", "patternProperties")):
            return ""
        inner = _FieldGrammar(self._lark, self._fields, self._root, self._depth + 1)
        if option["type"] == "object" and schemas.properties(option):
            return f'"{{" {inner._members(option)} "}}"'
        least, most = int(option.get("minItems", 0)), option.get("maxItems")
        if option["type"] != "array" or not isinstance(option.get("items"), Mapping) or most in (0, 1):
            return ""
        item = self._lark.rule(inner._value(schemas.options(option["items"], self._root)))
        counts = f"{max(0, least - 1)},{'' if most is None else int(most) - 1}"
        items = f"{item} ({self._lark.mark(self._fields.separator)} {item}){{{counts}}}"
        return f'"[" {items if least else optional(items)} "]"'

    def _raw_string(self, option: Mapping[str, Any], end: str) -> str:
        if option.keys().isdisjoint(("minLength", "maxLength")):
            return self._lark.text_through(end, ANY_TEXT)
        counts = f"{int(option.get('minLength', 0))},{int(option['maxLength']) if 'maxLength' in option else ''}"
        padding = leading_space(end)
        return self._lark.text_through(end, f"/(?s:.{{{counts}}})/ {quoted(padding) if padding else ''}")
