"""A data set's entries as lessons, and the part of it that is held out."""

import json
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from qcandle.errors import InputError
from qcandle.progress import Progress, silent
from qcandle.text.messages import Message, plain
from qcandle.text.tokenizer import Tokenizer
from qcandle.training.conversations import conversation_lessons
from qcandle.training.examples import Lesson
from qcandle.training.schedule import shuffled

FIELDS = '"text", "messages", or "prompt" and "completion"'
_STRETCH = r"(?s:.){1,1000000}.*\n?"  # a million characters, and the rest of the line
_USUAL_SHARE = 0.1
_USUALLY_AT_MOST = 32  # examples, so that validation stays quick

Item = TypeVar("Item")


class Document(NamedTuple):
    text: str


class Exchange(NamedTuple):
    prompt: str
    completion: str
    variables: Mapping[str, Any]  # for the chat template


class Conversation(NamedTuple):
    messages: Sequence[Message]
    first: int  # of the messages that may be learned
    variables: Mapping[str, Any]


Entry = Document | Exchange | Conversation


def checked_entry(fields: Mapping[str, Any]) -> Entry:
    """From a line of JSON. A null stands for a missing field, as in a table whose rows are of several kinds."""
    given = {name for name in ("text", "messages", "prompt", "completion") if fields.get(name) is not None}
    if given == {"text"}:
        return Document(_text(fields, "text"))
    if given in ({"messages"}, {"messages", "prompt"}):  # some published sets repeat the first message as a "prompt"
        return Conversation(plain(fields["messages"]), 1, _variables(fields))
    if given != {"prompt", "completion"}:
        has = ", ".join(f'"{name}"' for name, value in fields.items() if value is not None)
        raise InputError(f"a line must have just one of {FIELDS}, and this one has {has or 'nothing'}")
    if isinstance(fields["prompt"], list) and isinstance(fields["completion"], list):
        prompt = plain(fields["prompt"])
        return Conversation(prompt + plain(fields["completion"]), len(prompt), _variables(fields))
    return Exchange(_text(fields, "prompt"), _text(fields, "completion"), _variables(fields))


def _text(fields: Mapping[str, Any], name: str) -> str:
    text = fields[name]
    if not isinstance(text, str):
        raise InputError(f'"{name}" must be a string, in quotes')
    if not text.strip():
        raise InputError(f'"{name}" is empty')
    return text


def _variables(fields: Mapping[str, Any]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for name in ("chat_template_kwargs", "template_variables"):  # TRL's name and ours
        if not isinstance(fields.get(name), dict | None):
            raise InputError(f'"{name}" must be an object')
        variables |= fields.get(name) or {}
    if tools := _tools(fields.get("tools") or []):
        variables["tools"] = tools
    return variables


def _tools(tools: Any) -> list[Any]:
    if isinstance(tools, str):  # as tables keep them, since their schemas differ
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    if not isinstance(tools, list):
        raise InputError('"tools" must be a list, or a string with its JSON')
    return tools


class Encoder(NamedTuple):
    tokenizer: Tokenizer
    raw: bool  # a prompt is continued as it is, without the chat template
    parse_special: bool  # in text that is no message

    def lessons(self, entry: Entry) -> list[Lesson]:
        match entry:
            case Document(text):
                return [Lesson.whole(self._ended(self._opened(text)))]
            case Conversation() if self.raw:
                raise InputError("messages need the chat template, which --raw leaves out")
            case Conversation(messages, first, variables):
                return conversation_lessons(self.tokenizer, messages, variables, first)
            case Exchange(prompt, completion, variables) if self.tokenizer.chat_template and not self.raw:
                turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
                return conversation_lessons(self.tokenizer, turns, variables)
            case Exchange(prompt, completion, variables):
                if variables:
                    raise InputError("tools and template variables need a chat template")
                return [Lesson.answering(self._opened(prompt), self._ended(self._continued(completion)))]

    def tokens(self, text: str, progress: Progress = silent) -> Sequence[int]:
        """Of a long text. It is taken some lines at a time, since a list of all its ids is ten times as large."""
        ids = array("i")
        for stretch in re.finditer(_STRETCH, text):
            ids.extend(self._continued(stretch[0]) if ids else self._opened(stretch[0]))
            progress("data", stretch.end(), len(text))
        return ids

    def windows(self, ids: Sequence[int], length: int) -> Iterator[Lesson]:
        """Each reads `length` tokens, BOS included if the model wants one. No token is a target twice."""
        opening = self.tokenizer._opening
        for start in range(1, len(ids), length):
            yield Lesson.whole([*(opening or [ids[start - 1]]), *ids[start : start + length]])

    def _continued(self, text: str) -> list[int]:
        specials = self.tokenizer._specials if self.parse_special else self.tokenizer._added
        return self.tokenizer._encode(text, specials, continues=True)

    def _opened(self, text: str) -> list[int]:
        return self.tokenizer._opened(self.tokenizer.encode(text, add_special=False, parse_special=self.parse_special))

    def _ended(self, ids: list[int]) -> list[int]:
        """Without that, a model would never learn to stop."""
        eos = self.tokenizer._vocabulary.eos
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]


def split(examples: Sequence[Item], share: float | None, seed: int) -> tuple[list[Item], list[Item]]:
    """(those to train on, those held out for validation)"""
    if share is None:
        count = min(int(len(examples) * _USUAL_SHARE), _USUALLY_AT_MOST)
    else:
        count = max(1, round(len(examples) * share)) if share else 0
    if count >= len(examples):
        raise InputError(f"holding out {count} of the {len(examples)} examples would leave none to train on")
    held = set(shuffled(len(examples), seed, 0)[:count].tolist())
    kept = [example for index, example in enumerate(examples) if index not in held]
    return kept, [examples[index] for index in sorted(held)]
