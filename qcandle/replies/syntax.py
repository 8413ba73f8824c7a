"""How a model sets its thoughts and its calls apart from its content."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from qcandle.replies.schemas import kind_of

# What differs from call to call in a head or a tail.
NAME = "‹name›"
ID = "‹id›"
INDEX = "‹index›"
HOLE = re.compile(f"({NAME}|{ID}|{INDEX})")
CDATA = "<![CDATA["

_ATOM = re.compile(rf"{HOLE.pattern[1:-1]}|<[^<>\s‹]+>|\w+|\s|.")
_OBJECT_HEAD = re.compile(rf'([^‹]*)\{{[^{{}}]*"(\w+)":\s*"{NAME}"[^{{}}]*"(\w+)":\s*')

Stage = Literal["start", "thought", "content"]  # where in its reply a prompt leaves the model


def atoms(text: str, controls: re.Pattern[str]) -> list[str]:
    """The pieces that are never cut: control tokens, tags, words and single characters."""
    found: list[str] = []
    for index, stretch in enumerate(controls.split(text)):
        found += [stretch] if index % 2 else _ATOM.findall(stretch)
    return found


def leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())


def trailing_space(text: str) -> str:
    return text.removeprefix(text.rstrip())


@dataclass(frozen=True)
class Fields:
    """Arguments one by one, each as `key_start`, its key, one of `key_ends`, its value and `value_end`.

    With a `quote`, values are literals, as in `f(city="Oslo")`. Without, a string stands bare between tags, and only
    the tool's schema tells "42" from 42.
    """

    key_start: str
    key_ends: Mapping[str, str]  # by the value's JSON type, which some templates announce
    value_end: str = ""
    separator: str = ""
    quote: str = ""
    is_sorted: bool = False  # whether keys come in the order of the alphabet, and not in that of the schema
    has_cdata: bool = False  # whether a string may stand in XML's CDATA section

    def key_end(self, kind: str) -> str:
        return self.key_ends.get(kind, self.key_ends["object"])

    def written(self, key: str, value: Any) -> str:
        text = json.dumps(value, ensure_ascii=False)
        if isinstance(value, str) and self.quote not in ('"', "'"):
            text = self.quote + value + self.quote
        return self.key_start + key + self.key_end(kind_of(value)) + text + self.value_end


class CallObject(NamedTuple):
    """Of a call that is one JSON object, whose members may come in any order."""

    before: str
    name_key: str
    arguments_key: str
    after: str


@dataclass(frozen=True)
class CallForm:
    """`opening`, then each call as `head`, arguments and `tail` with a `separator` between, and then `closing`."""

    head: str
    tail: str = ""
    fields: Fields | None = None  # or else the arguments are a JSON object
    opening: str = ""
    separator: str | None = ""  # None if the model makes one call at a time
    closing: str = ""

    @cached_property
    def lead(self) -> str:
        """What all calls begin with."""
        return HOLE.split(self.opening + self.head)[0]

    @cached_property
    def is_marked(self) -> bool:
        """Whether it begins with a tag. Any other beginning may be prose, so it counts only at a message's start."""
        return bool(re.match(r"\s*(<|\[[A-Z]|\][<~])", self.lead))

    @cached_property
    def as_object(self) -> CallObject | None:
        found = _OBJECT_HEAD.fullmatch(self.head)
        if not found or self.fields:
            return None
        return CallObject(found[1], found[2], found[3], after=self.tail.partition("}")[2])

    def written(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        texts = []
        for index, (name, arguments) in enumerate(calls):
            body = json.dumps(arguments, ensure_ascii=False)
            if self.fields:
                body = self.fields.separator.join(self.fields.written(*field) for field in arguments.items())
            holes = {NAME: name, ID: f"call{index:05}", INDEX: str(index)}
            head, tail = (HOLE.sub(lambda hole: holes[hole[0]], part) for part in (self.head, self.tail))
            texts.append(head + body + tail)
        return self.opening + (self.separator or "").join(texts) + self.closing


@dataclass(frozen=True)
class Syntax:
    """Each mark has the white space that the template puts around it. A model may write other space, or none."""

    controls: re.Pattern[str]  # a mark's control tokens count only as tokens, never spelled out
    thought_start: str  # empty if every reply begins inside a thought
    thought_end: str
    thinks: bool  # whether the template knows of thoughts, or their marks are only the customary ones
    reasoning_key: str | None = None  # the field of a message that the template writes as its thought
    content_starts: tuple[str, ...] = ()
    content_ends: tuple[str, ...] = ()
    has_headers: bool = False  # gpt-oss's: they vary, and they are text where thoughts are left in the content
    call_forms: tuple[CallForm, ...] = ()  # the template's own first
    writes_calls: bool = False  # whether the template writes a message's `tool_calls`

    def has_closed_thought(self, prompt: str) -> bool:
        """Where content has a mark of its own, as in gpt-oss, every prompt may end as a thought does."""
        before, end, after = prompt.rpartition(self.thought_end.strip())
        if not end or after.strip():
            return False
        return not self.content_starts or before.rstrip().endswith(self.thought_start.strip())

    def stage_after(self, prompt: str) -> Stage:
        is_open = prompt.rstrip().endswith(self.thought_start.strip()) and not self.has_closed_thought(prompt)
        return "thought" if is_open else "start"
