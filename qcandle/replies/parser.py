"""The state machine that takes a reply apart while it is written."""

from collections.abc import Callable, Sequence

from qcandle.replies import known
from qcandle.replies.calls import CallReader, Schemas
from qcandle.replies.events import Content, Event, Reasoning
from qcandle.replies.reader import Reader, Reading, without_controls
from qcandle.replies.syntax import CallForm, Stage, Syntax

_LONGEST_HEADER = 200


class _Prose:
    """Passes text on, but for white space at its end, which may turn out to belong to a mark."""

    def __init__(self, kind: Callable[[str], Event], events: list[Event], *, holds_space: bool) -> None:
        self._kind = kind
        self._events = events
        self._holds_space = holds_space
        self._space = ""
        self.has_begun = False

    def write(self, text: str) -> None:
        text = without_controls(text)
        certain = text.rstrip() if self._holds_space else text
        if certain:
            self._events.append(self._kind(self._space + certain))
            self._space = ""
            self.has_begun = True
        self._space += text[len(certain) :]

    def begin_paragraph(self) -> None:
        self._space = "\n\n" if self.has_begun else ""

    def flush(self) -> None:
        if self._space:
            self._events.append(self._kind(self._space))
        self._space = ""


class Parser:
    """A reply is a row of sections: thoughts, content and calls. How its text is cut into pieces changes nothing."""

    def __init__(
        self,
        syntax: Syntax,
        tools: Schemas | None = None,
        stage: Stage = "start",
        *,
        continues: bool = False,
        verbatim: bool = False,
        ends_with_a_call: bool = False,
        only_own_forms: bool = False,
    ) -> None:
        """A reply that `continues` one of the caller's keeps its first white space.

        If it is `verbatim`, thoughts and their marks stay in the content, and only calls are taken out.
        Where a grammar guards the model's own forms of call, `only_own_forms` leaves no way around it.
        """
        self.events: list[Event] = []
        self.is_thinking = stage == "thought"
        self._syntax = syntax
        self._verbatim = verbatim
        self._reader = Reader(syntax.controls)
        self._calls = CallReader(self._reader, tools or {}, self.events, is_single=ends_with_a_call)
        self._forms = (*syntax.call_forms, *(() if only_own_forms else known.ANYWHERE)) if tools else ()
        self._forms_alone = known.ALONE if tools and not only_own_forms else ()
        self._content = _Prose(Content, self.events, holds_space=bool(tools))
        self._thought = self._content if verbatim else _Prose(Reasoning, self.events, holds_space=True)
        self._reading = self._reply(stage, continues)

    @property
    def has_ended(self) -> bool:
        """Whether it has made the one call that it may. Any further text is dropped."""
        return self._calls.has_all

    def add(self, text: str) -> None:
        self._reader.text += text
        next(self._reading, None)

    def add_control(self, spelling: str) -> None:
        self.add(self._reader.symbol(spelling))

    def finish(self) -> None:
        self._reader.has_ended = True
        next(self._reading, None)

    def _reply(self, stage: Stage, continues: bool) -> Reading[None]:
        syntax = self._syntax
        if stage == "thought":
            if not continues:
                yield from self._skip_padding()
            yield from self._read_thought()
        elif stage == "content":
            yield from self._read_content()
        while not self.has_ended and (yield from self._reader.peek()):
            if (yield from self._read_calls(self._forms)) or (yield from self._read_calls_alone()):
                continue
            if (yield from self._take_mark([syntax.thought_start])):
                yield from self._read_thought()
            elif not (yield from self._take_mark([syntax.thought_end])):  # alone, it says that there is no thought
                yield from self._read_message()
        if not self._calls.made:
            self._content.flush()

    def _read_message(self) -> Reading[None]:
        has_mark = yield from self._take_mark(self._syntax.content_starts, skips_padding=False)
        header = None if has_mark or not self._syntax.has_headers else (yield from self._unusual_header())
        if header:
            forms = [known.harmony_form(header)] if self._forms_alone else []
            if (yield from self._read_calls(forms)):
                return
            yield from self._take_mark([header], skips_padding=False)
        if header and "analysis" in header:
            self.is_thinking = True
            yield from self._read_thought()
            return
        if (has_mark or header) and not self._verbatim:
            self._content.begin_paragraph()
        yield from self._read_content()

    def _unusual_header(self) -> Reading[str | None]:
        """It is left unread."""
        reader = self._reader
        start = reader.at
        header = None
        if (yield from reader.take_any(known.HARMONY_OPENINGS)):
            while header is None and reader.at < start + _LONGEST_HEADER:
                if (yield from reader.take(known.HARMONY_MESSAGE)):
                    header = reader.spelled(reader.text[start : reader.at])
                elif not (yield from reader.character()):
                    break
        reader.at = start
        return header

    def _skip_padding(self) -> Reading[None]:
        """The indentation of the first line that has text is not padding."""
        if not self._verbatim:
            _, line_break, indentation = (yield from self._reader.spaces()).rpartition("\n")
            self._reader.at -= len(indentation) if line_break else 0

    def _take_mark(self, marks: Sequence[str], *, skips_padding: bool = True) -> Reading[bool]:
        reader = self._reader
        syntax = self._syntax
        start = reader.at
        mark = yield from reader.take_any(marks)
        if mark is None:
            return False
        self.is_thinking = mark == syntax.thought_start
        if self._verbatim:
            text = reader.text[start : reader.at]
            is_shown = syntax.has_headers or mark in (syntax.thought_start, syntax.thought_end)
            self._content.write(reader.spelled(text) if is_shown else text)
        if skips_padding or mark[-1].isspace():
            yield from self._skip_padding()
        return True

    def _read_thought(self) -> Reading[None]:
        """A call in here is only considered."""
        reader = self._reader
        end = [self._syntax.thought_end]
        while (yield from reader.until(reader.initials(end), self._thought.write)):
            if (yield from self._take_mark(end)):
                return
            self._thought.write((yield from reader.character()))
        self._thought.flush()

    def _read_content(self) -> Reading[None]:
        reader = self._reader
        ends = self._syntax.content_ends
        forms = [form for form in self._forms if form.is_marked]
        start = self._syntax.thought_start
        thoughts = [start] if self._syntax.controls.fullmatch(start) else []  # unlike a tag, it cannot be a quotation
        initials = reader.initials([*ends, *thoughts, *(form.lead for form in forms)])
        while (yield from reader.until(initials, self._content.write)):
            if (yield from self._read_calls(forms)) or (yield from self._take_mark(ends)):
                return
            if (yield from self._take_mark(thoughts)):
                yield from self._read_thought()
                return
            self._content.write((yield from reader.character()))

    def _read_calls(self, forms: Sequence[CallForm]) -> Reading[bool]:
        for form in forms:
            if (yield from self._calls.read(form)):
                if not (self._content.has_begun or self.has_ended):
                    yield from self._reader.spaces()
                return True
        return False

    def _read_calls_alone(self) -> Reading[bool]:
        for form in self._forms_alone:
            if (yield from self._calls.read_alone(form)):
                return True
        return False
