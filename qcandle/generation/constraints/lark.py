"""Writing a grammar in llguidance's Lark. Each method gives an expression, and adds the rules that it needs."""

import json
from collections.abc import Iterable
from typing import Any

from qcandle.replies.syntax import HOLE, ID, INDEX, NAME
from qcandle.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
_HOLES = {ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,3}/"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(choices: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(choices)) + ")"


def optional(expression: str) -> str:
    return f"({expression})?" if expression.strip() else ""


class Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.controls = tokenizer._controls
        self._control_ids = tokenizer._vocabulary.controls
        self._rules: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str) -> str:
        return self._add("rule", "", body)

    def word(self, body: str) -> str:
        """A regular expression that is matched as one, and as far as it can be."""
        return self._add("WORD", "", body)

    def shortest(self, body: str) -> str:
        return self._add("shortest", "[lazy]", self.word(body))

    def _add(self, kind: str, settings: str, body: str) -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{settings}: {body}")
        return name

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def mark(self, text: str, name: str = "") -> str:
        """A template's text, with its control tokens as tokens, and `name` as the function's."""
        items = []
        for index, stretch in enumerate(self.controls.split(text)):
            if index % 2:
                items.append(f"<[{self._control_ids[stretch]}]>")
            else:
                parts = HOLE.split(stretch.replace(NAME, name))
                items += [_HOLES.get(part) or quoted(part) for part in parts if part]
        return " ".join(items)

    def text_through(self, mark: str, text: str = ANY_TEXT) -> str:
        """That text, up to the first of these marks and with it."""
        solid = mark.lstrip()
        first = self.controls.split(solid)[0].rstrip()
        through_first = f"{text} {quoted(first)}" if first else text
        is_too_short = len(first) <= len("</")  # to end a text by itself: the control token after it does that
        opening = self.word(through_first) if is_too_short else self.shortest(through_first)
        return f"{opening} {self.mark(solid.removeprefix(first))}"
