"""Rendering an answer that is made of marks, to see what a template writes around them."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from qcandle.errors import QcandleError
from qcandle.replies.syntax import atoms
from qcandle.text.messages import Disguise
from qcandle.text.tokenizer import Tokenizer

QUESTION = "zqquestion"
THOUGHT = "zqthought"
CONTENT = "zqcontent"
NAMES = ("zqfirst", "zqsecond")
IDS = ("zqid0000a", "zqid0000b")
KEYS = ("zqkeya", "zqkeyb")
TEXT = "zqtext"
NUMBER = 7391
PARAMETERS = {
    "type": "object",
    "properties": {
        KEYS[0]: {"type": "string", "description": "Text."},
        KEYS[1]: {"type": "integer", "description": "A number."},
    },
    "required": list(KEYS),
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": PARAMETERS}}
    for name in NAMES
]
_ASKING = {"role": "user", "content": QUESTION}


def _answer(content: str, reasoning_key: str | None) -> dict[str, Any]:
    return {"role": "assistant", "content": content} | ({reasoning_key: THOUGHT} if reasoning_key else {})


def _shared(rows: list[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]


class Probe:
    """Each rendering is what follows the question, or is empty if the template fails."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.controls = tokenizer._controls
        vocabulary = tokenizer._vocabulary
        ends = [re.escape(text) for token in vocabulary.turn_ends if (text := vocabulary.tokens[token])]
        self.turn_end = re.compile("|".join(ends) or "(?!)")

    def _rendered(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        variables = {"enable_thinking": True, "thinking": True, "add_generation_prompt": False} | variables
        try:
            text = self._tokenizer._render_chat([_ASKING, *messages], variables, Disguise(self.controls))
        except QcandleError:
            return "" if "tools" in variables else self._rendered(messages, **variables, tools=_TOOLS)
        return text.partition(QUESTION)[2]

    def cue(self) -> str:
        return self._rendered([], add_generation_prompt=True)

    def answer(self, reasoning_key: str | None = None, *, is_last: bool = True) -> str:
        message = _answer(CONTENT, reasoning_key)
        return self._rendered([message] if is_last else [message, _ASKING])

    def calls(
        self, count: int, reasoning_key: str | None, *, last: Any = NUMBER, order: int = 1, as_text: bool = False
    ) -> str:
        """Each has two arguments, a string and `last`. Older templates want them `as_text`."""
        arguments = dict([(KEYS[0], TEXT), (KEYS[1], last)][::order])
        function = {"arguments": json.dumps(arguments) if as_text else arguments}
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name} | function}
            for call_id, name in zip(IDS[:count], NAMES, strict=False)
        ]
        return self._rendered([_answer("", reasoning_key) | {"tool_calls": calls}], tools=_TOOLS)

    def shared_start(self, *texts: str) -> str:
        return "".join(_shared([atoms(text, self.controls) for text in texts]))

    def shared_end(self, *texts: str) -> str:
        return "".join(reversed(_shared([atoms(text, self.controls)[::-1] for text in texts])))

    def within_turn(self, text: str) -> str:
        """Generation stops at the token that ends the turn."""
        return self.turn_end.split(text)[0]
