"""llama.cpp's GBNF, as Lark.

Lark first cuts a text into the longest words that it can, and GBNF knows only characters: after `[a-z]+` as a word, no
"ing" could follow. So a grammar without recursion becomes a single word, and any other has a word for each character.
"""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)

_LEXEME = re.compile(
    r"""\s+ | \#.*
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<text>(?:\\.|[^"\\])*)"
    | \[(?P<set>(?:\\.|[^\]\\])*)\]
    | (?P<token>!?<[^>]+>)
    | (?P<count>[*+?] | \{\s*\d+\s*(?:,\s*\d*\s*)?\})
    | (?P<sign>[()|.])
    | (?P<other>.)""",
    re.VERBOSE,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\]"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def _as_regex(character: str) -> str:
    is_hex = len(character) > len(r"\n")
    letter = _ESCAPES.get(character[1:], character[-1])
    return f"\\x{{{int(character[2:], 16) if is_hex else ord(letter):x}}}"


def _set(inside: str) -> str:
    ranges = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", inside.removeprefix("^"))
    members = "".join("-".join(map(_as_regex, filter(None, ends))) for ends in ranges)
    return f"/[{'^' if inside.startswith('^') else ''}{members}]/"


class _Translation:
    def __init__(self, source: str, token_ids: Mapping[str, int]) -> None:
        self._source = source
        self._token_ids = token_ids
        self._lexemes: list[re.Match[str]] = []  # the next is the last
        for found in _LEXEME.finditer(source):
            if found.lastgroup == "other":  # at once, since each open bracket is searched to the end
                raise self._unexpected(found, "a name, a string, a set or a group")
            self._lexemes += [found] if found.lastgroup else []
        self._lexemes.reverse()
        self._numbers = {"root": 0}
        self._uses: dict[str, set[str]] = {}
        self._has_tokens = False

    def lark(self) -> str:
        rules = {}
        while self._lexemes:
            head = self._lexemes.pop()
            if head.lastgroup != "head":
                raise self._unexpected(head, "a rule such as `root ::= ...`")
            used = self._uses[head["head"]] = set()
            rules[self._name(head["head"])] = self._alternatives(used)
        if missing := self._numbers.keys() - self._uses.keys():
            raise ValueError(f"it has no rule {min(missing)!r}")
        text = "\n".join(["start: rule_0", *(f"{name}: {body}" for name, body in rules.items())])
        return text.replace("rule_", "WORD_") if self._is_regular() else text

    def _is_regular(self) -> bool:
        try:
            TopologicalSorter(self._uses).prepare()
        except CycleError:
            return False
        return not self._has_tokens

    def _unexpected(self, found: re.Match[str], wanted: str) -> ValueError:
        line = self._source.count("\n", 0, found.start()) + 1
        return ValueError(f"line {line} has {found[0][:40]!r} where {wanted} should be")

    def _name(self, name: str) -> str:
        return f"rule_{self._numbers.setdefault(name, len(self._numbers))}"

    def _next_is(self, *signs: str) -> bool:
        return bool(self._lexemes) and self._lexemes[-1][0] in signs

    def _alternatives(self, used: set[str]) -> str:
        sequences = [self._sequence(used)]
        while self._next_is("|"):
            self._lexemes.pop()
            sequences.append(self._sequence(used))
        return " | ".join(sequences)

    def _sequence(self, used: set[str]) -> str:
        items: list[str] = []
        while self._lexemes and self._lexemes[-1].lastgroup != "head" and not self._next_is("|", ")"):
            found = self._lexemes.pop()
            if found.lastgroup == "count" and items:
                count = "".join(found[0].split())
                items[-1] = '""' if count in ("{0}", "{0,0}") else f"({items[-1]}){count}"
            else:
                items.append(self._item(found, used))
        return " ".join(items) or '""'

    def _item(self, found: re.Match[str], used: set[str]) -> str:
        match found.lastgroup, found[0]:
            case "name", name:
                used.add(name)
                return self._name(name)
            case "text", _:
                return " ".join(f"/{_as_regex(each)}/" for each in re.findall(_CHARACTER, found["text"])) or '""'
            case "set", _:
                return _set(found["set"])
            case "token", text:
                return self._token(text)
            case "sign", ".":
                return "/(?s:.)/"
            case "sign", "(":
                inside = self._alternatives(used)
                if not self._next_is(")"):
                    raise self._unexpected(found, "a closed group")
                self._lexemes.pop()
                return f"({inside})"
        raise self._unexpected(found, "a name, a string, a set or a group")

    def _token(self, text: str) -> str:
        """`<[1000]>` or `<think>`, or with `!` any other."""
        self._has_tokens = True
        spelled = text.removeprefix("!")
        by_id = re.fullmatch(r"<\[(\d+)\]>", spelled)
        if not by_id and spelled not in self._token_ids:
            raise ValueError(f"{spelled} is not one token of this model")
        return f"<[{'^' if text != spelled else ''}{by_id[1] if by_id else self._token_ids[spelled]}]>"


def as_lark(source: str, token_ids: Mapping[str, int]) -> str:
    return _Translation(source, token_ids).lark()
