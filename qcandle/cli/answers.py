"""An answer on standard output."""

import sys
from typing import TYPE_CHECKING

import qcandle
from qcandle.cli import console
from qcandle.replies.events import Content, Reasoning

if TYPE_CHECKING:
    from qcandle.generation.options import Options


def for_output(given: "Options") -> "Options":
    """A terminal can show thoughts apart, dimmed. In a pipe they keep their marks, unless they are to be left out."""
    if given.get("reasoning_format") or sys.stdout.isatty():
        return given
    return {**given, "reasoning_format": "none"}


def write_answer(stream: "qcandle.Stream", report: console.Reporter) -> None:
    is_after_thought = False
    for event in stream.events():
        report.silence()  # a bar for a kernel that guesses need would overwrite the text
        if isinstance(event, Reasoning) and sys.stdout.isatty():
            console.write(event.text, is_dim=True)
            is_after_thought = True
        elif isinstance(event, Content):
            console.write("\n\n" + event.text if is_after_thought else event.text)
            is_after_thought = False


def note_if_cut_short(done: "qcandle.Completion", max_tokens: int | None, context_length: int) -> None:
    if done.finish_reason == "length":
        is_full = len(done.tokens) != max_tokens
        cause = f"the context of {context_length} tokens is full" if is_full else f"-n is {max_tokens}"
        console.notice(f"the answer was cut short: {cause}")
