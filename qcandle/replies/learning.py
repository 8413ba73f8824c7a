"""A model's syntax, from its own chat template."""

import re
from dataclasses import replace
from weakref import WeakKeyDictionary

from qcandle.replies import known
from qcandle.replies.learning_calls import call_form
from qcandle.replies.probing import CONTENT, NAMES, THOUGHT, Probe
from qcandle.replies.syntax import CallForm, Syntax, atoms
from qcandle.text.tokenizer import Tokenizer

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_LEARNED = WeakKeyDictionary[Tokenizer, Syntax]()


def syntax_of(tokenizer: Tokenizer) -> Syntax:
    if tokenizer not in _LEARNED:
        _LEARNED[tokenizer] = _learned(tokenizer)
    return _LEARNED[tokenizer]


def _learned(tokenizer: Tokenizer) -> Syntax:
    probe = Probe(tokenizer)
    syntax = _with_known_thoughts(tokenizer)
    cue = probe.cue()
    if not cue:
        return syntax
    key = next((key for key in _REASONING_KEYS if re.search(f"(?s){THOUGHT}.*{CONTENT}", probe.answer(key))), None)
    thoughtful = probe.answer(key)
    if CONTENT not in thoughtful:
        return syntax
    plain = probe.answer() or thoughtful.replace(THOUGHT, "")  # a template may insist on a thought

    # What begins every answer is no part of one: the end of the question, and the role.
    header = probe.shared_start(*filter(None, (cue, plain, thoughtful, probe.answer(is_last=False))))
    before, _, after = plain.removeprefix(header).partition(CONTENT)
    if key:
        syntax, header = _with_thoughts(syntax, probe, key, header, thoughtful, before)
    else:
        for mark in (syntax.thought_start, syntax.thought_end):
            before = before.replace(mark.strip(), "")
        syntax = replace(syntax, content_starts=(before,) if before.strip() else ())

    end = probe.within_turn(after)
    ends = [end] if end.strip() and end != after else []
    if key and syntax.content_starts:  # content is then a message like a thought, and another may follow it
        ends.insert(0, syntax.thought_end)
    syntax = replace(syntax, content_ends=tuple(dict.fromkeys(ends)))

    if form := call_form(probe, syntax, header):
        syntax = replace(syntax, call_forms=known.with_habits(form), writes_calls=True)
    elif form := call_form(probe, syntax, header, as_text=True) or _known_form(tokenizer, probe):
        syntax = replace(syntax, call_forms=(form,))
    return known.with_harmony(syntax) if syntax.thought_start == known.HARMONY_THOUGHT else syntax


def _with_thoughts(
    syntax: Syntax, probe: Probe, key: str, header: str, thoughtful: str, before_content: str
) -> tuple[Syntax, str]:
    """And the header, less the start of a thought if every answer has one."""
    start, _, rest = thoughtful.removeprefix(header).partition(THOUGHT)
    between = rest.partition(CONTENT)[0]
    if not between.strip():
        return syntax, header
    if not start.strip() and (opened := _opening_tag(header, probe)):
        header = header.removesuffix(opened)
        start = opened + start

    if before_content.strip() and between.endswith(before_content) and between.removesuffix(before_content).strip():
        end = between.removesuffix(before_content)
    else:  # the content follows an empty thought. Calls follow a thought too, so what both have is the thought's end.
        end = probe.shared_start(between, probe.calls(1, key).partition(THOUGHT)[2])
        end = end if end.strip() and between.removeprefix(end).strip() else between
    content_starts = (between.removeprefix(end),) if end != between else ()
    learned = replace(syntax, thought_start=start, thought_end=end, content_starts=content_starts)
    return replace(learned, thinks=True, reasoning_key=key), header


def _opening_tag(header: str, probe: Probe) -> str:
    """Its end from the last piece that speaks of thinking, and a control token before a bare word."""
    pieces = atoms(header, probe.controls)
    for index in reversed(range(len(pieces))):
        if re.search("think|thought", pieces[index], re.IGNORECASE):
            return "".join(pieces[index - 1 if pieces[index].isalpha() else index :])
    return ""


def _in_template(tokenizer: Tokenizer, tag: str) -> bool:
    return tag in (tokenizer.chat_template or "") or tag in (tokenizer._tool_template or "")


def _with_known_thoughts(tokenizer: Tokenizer) -> Syntax:
    """Many templates drop the thoughts of earlier answers, or never heard of them."""
    for start, end in known.THOUGHTS:
        if _in_template(tokenizer, end.strip()):
            return Syntax(tokenizer._controls, start, end, thinks=True)
    pairs = (pair for pair in known.THOUGHTS if pair[1].strip() in tokenizer._vocabulary.ids)
    return Syntax(tokenizer._controls, *next(pairs, known.THOUGHTS[0]), thinks=False)


def _known_form(tokenizer: Tokenizer, probe: Probe) -> CallForm | None:
    if NAMES[0] in probe.calls(1, None):  # in a form of its own, which could not be learned
        return None
    tags = [tag for tag in known.BY_TAG if _in_template(tokenizer, tag)]
    tags += [tag for tag in known.BY_TAG if tag in tokenizer._vocabulary.ids]
    return known.BY_TAG[tags[0]] if tags else None
