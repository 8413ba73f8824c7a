"""The grammar of a whole reply: a thought is free, and what is asked for begins after it."""

import copy
import json
from typing import Any

from qcandle.errors import InputError
from qcandle.generation.constraints.calls import CallGrammar
from qcandle.generation.constraints.formats import Format
from qcandle.generation.constraints.lark import ANY_TEXT, Lark, one_of, optional, quoted
from qcandle.generation.constraints.matching import Constraint
from qcandle.generation.options import Options
from qcandle.generation.prompts import Prepared
from qcandle.replies.syntax import CallForm, Syntax
from qcandle.text.tokenizer import Tokenizer


class Constraints:
    """For the answers to several prompts with the same options. Each grammar is compiled once."""

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer = tokenizer
        self._format = Format.from_options(options)
        self._unused: dict[Any, Constraint] = {}

    def after(self, prompt: Prepared) -> Constraint | None:
        is_forced = prompt.tools.is_forced
        if not (self._format or prompt.tools.are_enforced):
            return None
        subject = self._format.subject if self._format and not is_forced else "a tool's schema"
        if prompt.stage == "content" and (self._format or is_forced):
            raise InputError(f"a message that is continued has begun already, so {subject} cannot be kept to")
        key = (prompt.syntax is None, prompt.stage, prompt.thinking)
        if key not in self._unused:
            self._unused[key] = Constraint(self._tokenizer, subject, lambda: self._grammar(prompt))
        return copy.copy(self._unused[key])

    def _grammar(self, prompt: Prepared) -> str:
        content = []
        if self._format and not prompt.tools.is_forced:
            content = [self._format.grammar(self._tokenizer) | {"name": "content"}]
        if prompt.syntax is None:
            return json.dumps({"grammars": content})
        lark = Lark(self._tokenizer)
        start = _ReplyGrammar(lark, prompt, prompt.syntax).reply(has_format=bool(content))
        return json.dumps({"grammars": [{"lark_grammar": lark.source(start)}, *content]})


class _ReplyGrammar:
    def __init__(self, lark: Lark, prompt: Prepared, syntax: Syntax) -> None:
        self._lark = lark
        self._prompt = prompt
        self._syntax = syntax
        self._calls = CallGrammar(lark, prompt.tools)
        self._forms = syntax.call_forms if prompt.tools.allowed else ()

    def reply(self, *, has_format: bool) -> str:
        prompt = self._prompt
        if prompt.tools.is_forced:
            choices = self._only_calls()
        elif has_format:
            choices = [self._framed("@content"), *self._only_calls()]
        else:
            choices = self._free_text_or_calls()
        is_free = not (has_format or prompt.tools.is_forced)
        may_think = prompt.thinking == "wanted" or (prompt.thinking == "possible" and is_free)
        return f"{self._thought(may_open=may_think)} {one_of(choices)}"

    def _either_spacing(self, mark: str) -> str:
        return one_of(self._lark.mark(text) for text in (mark.rstrip(), mark.strip()))

    def _thought(self, *, may_open: bool) -> str:
        syntax = self._syntax
        if self._prompt.stage == "thought":
            return self._lark.text_through(syntax.thought_end)
        if self._prompt.stage == "start" and may_open and syntax.thought_start.strip():
            return optional(
                f"{self._either_spacing(syntax.thought_start)} {self._lark.text_through(syntax.thought_end)}"
            )
        return ""

    def _only_calls(self) -> list[str]:
        return [self._calls.calls(form) for form in self._forms]

    def _content_start(self) -> str:
        starts = self._syntax.content_starts if self._prompt.stage != "content" else ()
        return one_of(map(self._lark.mark, starts)) if starts else ""

    def _framed(self, content: str) -> str:
        last_end = [end for end in self._syntax.content_ends if end != self._syntax.thought_end]
        return f"{self._content_start()} {content} {optional(self._lark.mark(''.join(last_end[:1])))}"

    def _free_text_or_calls(self) -> list[str]:
        """Text is free until a call begins. From there on, the call keeps to its tool's schema."""
        syntax = self._syntax
        text = self._text_not_beginning_with(
            [syntax.thought_start, *(form.lead[:1] for form in self._forms if not form.is_marked)]
        )
        free = optional(self._lark.word(text))
        choices = [self._framed(free), *self._only_calls()]
        if syntax.content_starts:  # then content is a section of its own, which must end first
            ends = one_of(map(self._lark.mark, syntax.content_ends)) if syntax.content_ends else ""
            return [*choices, f"{self._content_start()} {free} {ends} {one_of(self._only_calls())}"]
        return [*choices, *(self._text_then_calls(text, form) for form in self._forms if form.is_marked)]

    def _text_not_beginning_with(self, marks: list[str]) -> str:
        """A control token is never text anyway."""
        if self._syntax.content_starts or self._prompt.stage == "content":
            return ANY_TEXT
        starts = [start for mark in marks if (start := self._lark.controls.split(mark.strip())[0])]
        if not starts:
            return ANY_TEXT
        return self._lark.word(f"{ANY_TEXT} & ~(/\\s*/ {one_of(map(quoted, starts))} {ANY_TEXT})")

    def _text_then_calls(self, text: str, form: CallForm) -> str:
        """The call begins with its first tag."""
        lead = form.lead.lstrip()
        pieces = self._lark.controls.split(lead)
        is_control_first = len(pieces) > 1 and len(pieces[0]) <= len("</")
        tag = "".join(pieces[:2]) if is_control_first else pieces[0].splitlines()[0].partition(">")[0]
        return f"{self._lark.text_through(tag, text)} {self._calls.calls(form, written=tag)}"
