"""A tokenizer as a checkpoint's files describe it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qcandle.convert.settings import Settings
from qcandle.errors import FormatError
from qcandle.text.vocabulary import TokenType

FLAGS = ("lstrip", "rstrip", "single_word")
NEVER_MERGED = -1e9


class Token(NamedTuple):
    text: str
    type: TokenType
    score: float = 0.0
    flags: tuple[str, ...] = ()

    @classmethod
    def added(cls, entry: Settings) -> "Token":
        kind = TokenType.CONTROL if entry.get("special", bool, False) else TokenType.USER_DEFINED
        return cls(entry.get("content", str), kind, flags=tuple(flag for flag in FLAGS if entry.get(flag, bool, False)))


@dataclass
class Described:
    """What a file says of a tokenizer."""

    tokens: dict[int, Token]
    keys: dict[str, Any]  # GGUF's
    own_keys: dict[str, Any] = field(default_factory=dict)
    around: dict[str, int] = field(default_factory=dict)  # the "bos" and "eos" that it puts around a text
    merges: list[str] = field(default_factory=list)


def steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Of a normalizer or a pre-tokenizer, without the sequences that hold them."""
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or []:
            yield from steps(step)
    elif stage:
        yield stage


def unsupported(stage: str, step: dict[str, Any]) -> FormatError:
    return Settings({stage: step}, "tokenizer.json: ").refusal(stage, "which is not supported")
