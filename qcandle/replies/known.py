"""What templates do not show: the marks of models whose templates drop thoughts or calls, and models' other habits."""

import re
from dataclasses import replace

from qcandle.replies.syntax import ID, INDEX, NAME, CallForm, Fields, Syntax

THOUGHTS = (
    ("<think>\n", "\n</think>\n\n"),  # the customary pair
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)

_OBJECT = f'{{"name": "{NAME}", "arguments": '
_TAGS = Fields("<parameter=", {"object": ">\n"}, "\n</parameter>\n")

HERMES = CallForm(f"<tool_call>\n{_OBJECT}", "}\n</tool_call>", separator="\n")
# Each is the model's own if its template or vocabulary has the first tag, and the template writes no calls.
BY_TAG = {
    "<|tool_call_start|>": CallForm(
        f"{NAME}(",
        ")",
        Fields("", {"object": "="}, separator=", ", quote='"'),
        opening="<|tool_call_start|>[",
        separator=", ",
        closing="]<|tool_call_end|>",
    ),
    "<|tool_calls_section_begin|>": CallForm(
        f"<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "<|/tool_call|>": CallForm(_OBJECT, "}", opening="<|tool_call|>[", separator=", ", closing="]<|/tool_call|>"),
    "<|tool_call|>": CallForm(_OBJECT, "}", opening="<|tool_call|>[", separator=", ", closing="]"),
    "<tool_call>": HERMES,
}
# Fine-tuned models keep the habits of their data, whatever their templates say. These cannot be taken for prose.
ANYWHERE = (
    *BY_TAG.values(),
    CallForm(f"<tool_call>\n<function={NAME}>\n", "</function>\n</tool_call>", _TAGS),
    CallForm(f"<function={NAME}>\n", "</function>\n</tool_call>", _TAGS),
    CallForm(_OBJECT, "}", opening="<|python_tag|>", separator="; "),
    CallForm(_OBJECT, "}", opening="[TOOL_CALLS][", separator=", ", closing="]"),
    CallForm(f"[TOOL_CALLS]{NAME}[ARGS]"),
    CallForm(f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]"),
)
# These can, so they are calls only if the reply has nothing else.
ALONE = (
    CallForm(_OBJECT, "}"),
    CallForm(_OBJECT, "}", opening="[", separator=", ", closing="]"),
    *(CallForm(fence + _OBJECT, "}\n```") for fence in ("```json\n", "```tool_code\n", "```\n")),
)

HARMONY_THOUGHT = "<|channel|>analysis<|message|>"
HARMONY_OPENINGS = ("<|channel|>", "to=")
HARMONY_MESSAGE = "<|message|>"


def harmony_form(header: str) -> CallForm:
    """Of a call with just this header. If that names no function, no call has it."""
    head, count = re.subn(r"(?<=to=functions\.)[^\s<]+", NAME, header, count=1)
    return CallForm(head if count else header + NAME + HARMONY_MESSAGE, separator=None)


def with_habits(form: CallForm) -> tuple[CallForm, ...]:
    """Models that write `<tool_call><function=...>` often leave out the first tag."""
    inner = form.head.removeprefix("<tool_call>").lstrip()
    return (form, replace(form, head=inner)) if inner != form.head and inner.startswith("<function=") else (form,)


def with_harmony(syntax: Syntax) -> Syntax:
    """gpt-oss's format lets a header's parts come in either order, and the model prefers the one its template lacks."""
    recipient = f" to=functions.{NAME}"
    headers = (
        f"{recipient}<|channel|>commentary",
        f"<|channel|>commentary{recipient}",
        f"<|channel|>analysis{recipient}",
    )
    kinds = (" json", " <|constrain|>json", " code", "")
    return replace(
        syntax,
        content_starts=tuple(
            f"<|channel|>{channel}<|message|>" for channel in ("final", "final <|constrain|>json", "commentary")
        ),
        content_ends=(syntax.thought_end,),
        has_headers=True,
        call_forms=tuple(
            CallForm(f"{header}{kind}<|message|>", separator=None) for header in headers for kind in kinds
        ),
    )
