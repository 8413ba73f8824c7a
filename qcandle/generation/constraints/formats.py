"""What the options `json_schema`, `grammar` and `regex` ask of an answer's content."""

import json
from typing import Any, NamedTuple, Self

from qcandle.errors import InputError
from qcandle.generation.constraints import gbnf
from qcandle.generation.constraints.schemas import answer_schema
from qcandle.generation.options import Options
from qcandle.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 100_000
_SUBJECTS = {"json_schema": "the JSON Schema", "grammar": "the grammar", "regex": "the regex"}


class Format(NamedTuple):
    option: str
    value: Any

    @classmethod
    def from_options(cls, options: Options) -> Self | None:
        given = [cls(name, value) for name in _SUBJECTS if (value := options.get(name)) is not None]
        if len(given) > 1:
            raise InputError(f"{given[0].option} and {given[1].option} each constrain the answer: give one of them")
        return given[0] if given else None

    @property
    def subject(self) -> str:
        return _SUBJECTS[self.option]

    def grammar(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """As an entry in llguidance's list of grammars."""
        if self.option == "json_schema":
            return {"json_schema": answer_schema(self.value)}
        if not isinstance(self.value, str):
            raise InputError(f"{self.option} must be a str, not a {type(self.value).__name__}")
        if len(self.value) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"{self.subject} has more than {MAX_GRAMMAR_CHARACTERS} characters")
        if self.option == "regex":
            return {"lark_grammar": _from_regex(self.value)}
        is_gbnf = gbnf.RULE.search(self.value)
        return {"lark_grammar": gbnf.as_lark(self.value, tokenizer._vocabulary.ids) if is_gbnf else self.value}


def _from_regex(pattern: str) -> str:
    from llguidance import LLMatcher

    return json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"][0]["lark_grammar"]
