"""The form of a model's calls, from how its template writes one and how it writes two."""

import re
from dataclasses import replace
from typing import Any

from qcandle.replies.events import Reply
from qcandle.replies.parser import Parser
from qcandle.replies.probing import IDS, KEYS, NAMES, NUMBER, PARAMETERS, TEXT, THOUGHT, Probe
from qcandle.replies.schemas import kind_of
from qcandle.replies.syntax import CDATA, ID, INDEX, NAME, CallForm, Fields, Syntax

_AS_JSON = re.compile(rf'\{{\s*"{KEYS[0]}":\s*"{TEXT}",\s*"{KEYS[1]}":\s*{NUMBER}\s*\}}')
_AS_FIELDS = re.compile(f"{KEYS[0]}(.*?){TEXT}(.*?){KEYS[1]}(.*?){NUMBER}", re.DOTALL)
_LONGEST_MARK = 200
# A value of each other type, with a pattern for its start.
_OTHER_VALUES: list[tuple[Any, str]] = [(True, "[Tt]rue"), ([], r"\["), ({}, r"\{"), (None, "null|None")]


def call_form(probe: Probe, syntax: Syntax, header: str, *, as_text: bool = False) -> CallForm | None:
    """None if the template writes no calls, or writes them in a way that the parser cannot read back."""
    one, two = (
        _calls_alone(probe.calls(count, syntax.reasoning_key, as_text=as_text), probe, syntax, header)
        for count in (1, 2)
    )
    arguments = _AS_JSON if _AS_JSON.search(one) else _AS_FIELDS
    if not (found := arguments.search(one)):
        return None
    before, *_, after = arguments.split(_with_holes(one))
    form = CallForm(before, after, separator=None)
    if len(gaps := arguments.sub("\0", _with_holes(two)).split("\0")) == 3:
        form = _with_separator(probe, *gaps)
    if arguments is _AS_FIELDS:
        form = _with_fields(form, probe, *found.groups())
    return form if _reads_back(form, syntax, one if form.separator is None else two) else None


def _calls_alone(rendered: str, probe: Probe, syntax: Syntax, header: str) -> str:
    """Without the header, a thought, the marks of empty content, and the end of the turn."""
    text = rendered.removeprefix(probe.shared_start(rendered, header))
    text = text.rpartition(THOUGHT)[2]
    for mark in (syntax.thought_start, syntax.thought_end, *syntax.content_starts[:1], *syntax.content_ends):
        if mark.strip() and text.lstrip().startswith(mark.strip()):
            text = text.lstrip().removeprefix(mark.strip()).lstrip("\n")
    text = probe.within_turn(text)
    ending = text.rpartition(str(NUMBER))[2]
    if len(ending) > _LONGEST_MARK:  # Command R's template does not end the turn, and goes on with instructions
        return text.removesuffix(ending) + probe.controls.split(ending)[0]
    return text


def _with_holes(text: str) -> str:
    text = re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))
    return re.sub(r"\b[012]\b", INDEX, text)


def _with_separator(probe: Probe, before: str, between: str, after: str) -> CallForm:
    """What stands after both calls' arguments is the tail, and what stands before both is the head."""
    tail = probe.shared_start(between, after)
    between = between.removeprefix(tail)
    head = probe.shared_end(before, between)
    separator = between.removesuffix(head)
    return CallForm(head, tail, None, before.removesuffix(head), separator, after.removeprefix(tail))


def _with_fields(form: CallForm, probe: Probe, before_text: str, after_text: str, before_number: str) -> CallForm:
    """The head so far ends with the start of a key, and the tail begins with the end of a value."""
    quote = before_text.removeprefix(before_number)
    if quote and quote != before_text and after_text.startswith(quote):
        is_sorted = bool(_AS_FIELDS.search(probe.calls(1, None, order=-1)))
        fields = Fields("", {"object": before_number}, "", after_text.removeprefix(quote), quote, is_sorted)
        return replace(form, fields=fields)
    value_end = probe.shared_start(after_text, form.tail)
    key_start = after_text.removeprefix(value_end)
    key_ends = {"string": before_text, "integer": before_number, "number": before_number, "object": before_number}
    if before_text != before_number:
        for value, start in _OTHER_VALUES:
            if found := re.search(f'{KEYS[1]}(.*[^\\w"])(?:{start})', probe.calls(1, None, last=value).split("\n")[-1]):
                key_ends[kind_of(value)] = found[1]
    fields = Fields(key_start, key_ends, value_end, has_cdata=CDATA in probe.calls(1, None, last="<\n"))
    head = form.head.rstrip().removesuffix(key_start.strip())
    return replace(form, head=head, tail=form.tail.removeprefix(value_end), fields=fields)


def _reads_back(form: CallForm, syntax: Syntax, text: str) -> bool:
    if NAME not in form.head:
        return False
    parser = Parser(replace(syntax, call_forms=(form,)), dict.fromkeys(NAMES, PARAMETERS))
    for index, stretch in enumerate(syntax.controls.split(text)):
        parser.add_control(stretch) if index % 2 else parser.add(stretch)
    parser.finish()
    reply = Reply.from_events(parser.events)
    expected = {"name": NAMES[0], "arguments": dict(zip(KEYS, (TEXT, NUMBER), strict=True))}
    return not reply.content.strip() and [call["function"] for call in reply.tool_calls[:1]] == [expected]
