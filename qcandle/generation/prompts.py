"""A prompt's ids, with what is needed to read and constrain the answer to it."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from qcandle.errors import InputError
from qcandle.generation.conversation import Conversation
from qcandle.generation.effort import SWITCHES, effort_variables
from qcandle.generation.options import FOR_MESSAGES, Options
from qcandle.generation.tools import Tools
from qcandle.replies.events import REASONING_FORMATS
from qcandle.replies.parser import Parser
from qcandle.replies.syntax import Stage, Syntax
from qcandle.text.habits import MARK
from qcandle.text.messages import Message, plain
from qcandle.text.tokenizer import Tokenizer

Thinking = Literal["over", "possible", "wanted"]  # of a thought that the model would open itself


@dataclass(frozen=True)
class Prepared:
    ids: list[Any]
    syntax: Syntax | None = None  # None for a plain prompt, whose answer is all content
    stage: Stage = "start"
    thinking: Thinking = "over"
    continues: bool = False  # whether the caller wrote the start of this same message
    is_verbatim: bool = False
    tools: Tools = field(default_factory=Tools)

    def thought_end(self, tokenizer: Tokenizer) -> list[int]:
        mark = self.syntax.thought_end.strip() if self.syntax else ""
        return tokenizer._encode(mark, tokenizer._specials, continues=True)

    def parser(self) -> Parser | None:
        if self.syntax is None:
            return None
        return Parser(
            self.syntax,
            self.tools.schemas,
            self.stage,
            continues=self.continues,
            verbatim=self.is_verbatim,
            ends_with_a_call=not self.tools.is_parallel,
            only_own_forms=self.tools.are_enforced,
        )


def _is_verbatim(options: Options) -> bool:
    wanted = options.get("reasoning_format")
    if wanted is not None and wanted not in REASONING_FORMATS:
        raise InputError(f"reasoning_format is one of {', '.join(REASONING_FORMATS)}, not {reprlib.repr(wanted)}")
    return wanted == "none"


def plain_prompt(ids: list[Any], options: Options) -> Prepared:
    for name in FOR_MESSAGES:
        if options.get(name):
            raise InputError(f"{name} needs messages, and this prompt is plain text or ids")
    return Prepared(ids, is_verbatim=_is_verbatim(options), tools=Tools.from_options(options))


def chat_prompt(
    tokenizer: Tokenizer, messages: Sequence[Message], options: Options, check: Callable[[str], object] = len
) -> Prepared:
    """`check` may refuse the text before it is encoded."""
    tools = Tools.from_options(options)
    variables = _variables(tokenizer, options)
    conversation = Conversation(tokenizer, variables, tools.shown)
    syntax = conversation.syntax
    begun = None
    if options.get("continue_final_message"):
        messages, begun = _split_final(plain(messages))
    if begun:
        text, stage = _continued(conversation, messages, begun)
    else:
        text = conversation.render(messages)
        if options.get("reasoning_effort") == "none":
            text += _instead_of_thinking(tokenizer, syntax, text)
        stage = syntax.stage_after(text)
    check(conversation.disguise.reveal(text))
    if tools.shown and not conversation.knows_tools:  # a model that was only told the form is held to it
        tools = replace(tools, is_described=True, is_parallel=False)
    return Prepared(
        tokenizer._encode_rendered(text, conversation.disguise),
        syntax,
        stage,
        _thinking(syntax, text, variables),
        continues=begun is not None,
        is_verbatim=_is_verbatim(options),
        tools=tools,
    )


def _variables(tokenizer: Tokenizer, options: Options) -> dict[str, Any]:
    given = options.get("template_variables") or {}
    if not isinstance(given, Mapping):
        raise InputError("template_variables must be a dictionary")
    if options.get("tools") and given.get("tools"):
        raise InputError("the tools are given twice: as an option, and as a template variable")
    effort = effort_variables(options.get("reasoning_effort"), tokenizer.chat_template or "")
    for name, value in effort.items():
        if given.get(name, value) != value:
            raise InputError(f"reasoning_effort contradicts the template variable {name}")
    return {**given, **effort}


def _thinking(syntax: Syntax, text: str, variables: Mapping[str, Any]) -> Thinking:
    """A model whose content has a mark of its own chooses between the two in every reply."""
    if syntax.has_closed_thought(text):
        return "over"
    is_wanted = syntax.content_starts or any(variables.get(name) for name in SWITCHES)
    return "wanted" if syntax.thinks and is_wanted else "possible"


def _instead_of_thinking(tokenizer: Tokenizer, syntax: Syntax, text: str) -> str:
    """An empty thought, or the rest of one, unless the template has seen to that."""
    if not syntax.thinks or syntax.has_closed_thought(text):
        return ""
    if syntax.stage_after(text) == "thought":
        return syntax.thought_end
    return "" if tokenizer._habits.is_switched_by(SWITCHES) else syntax.thought_start + syntax.thought_end


def _split_final(messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
    """The earlier messages, and the last unless it is empty."""
    *earlier, final = messages
    if final["role"] != "assistant" or not earlier:
        raise InputError("continue_final_message needs an assistant's message after the others")
    if final.get("tool_calls"):
        raise InputError("a message with tool_calls cannot be continued")
    return earlier, final if final["content"] or final.get("reasoning_content") else None


def _continued(conversation: Conversation, earlier: Sequence[Message], final: dict[str, Any]) -> tuple[str, Stage]:
    """The prompt's text, and where in its message that leaves the model."""
    syntax = conversation.syntax
    content = final["content"]
    start = syntax.thought_start.strip()
    is_open_thought = start and content.startswith(start) and syntax.thought_end.strip() not in content
    if content and not is_open_thought:
        whole = conversation.render([*earlier, final | {"content": content + MARK}], add_generation_prompt=False)
        text, mark, _ = whole.rpartition(MARK)
        if not mark:
            raise InputError("the chat template leaves out the last message, so it cannot be continued")
        return text, "content"

    # A template would close an unfinished thought, or drop it.
    thought = content.removeprefix(start) if content else final["reasoning_content"]
    if not isinstance(thought, str):
        raise InputError("a message's reasoning_content must be text")
    if not (content or syntax.thinks):
        raise InputError("this model writes no thoughts, so reasoning_content alone cannot be continued")
    cue = conversation.render(earlier)
    if syntax.has_closed_thought(cue):
        raise InputError("a thought cannot be continued while thinking is turned off")
    thought = conversation.disguise.hide({"thought": thought})["thought"]
    if syntax.stage_after(cue) == "thought":
        return cue + thought.removeprefix(cue[len(cue.rstrip()) :]), "thought"
    return cue + (start if content else syntax.thought_start) + thought, "thought"
