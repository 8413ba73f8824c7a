"""A file's tokens, and which of them are special."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from qcandle.errors import FormatError
from qcandle.files.values import REQUIRED, setting

PREFIX = "tokenizer.ggml."
OWN_PREFIX = "tokenizer.qcandle."  # for what a tokenizer.json can say and GGUF has no key for


class TokenType(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


# Files name only one or two of their end-of-turn tokens, and some do not even mark them as control tokens.
_TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|eot|>", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
    *("[e~[", "<|flush|>", "<|calls|>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|ifm|im_end|>"),
)
_MESSAGE_END = "<|end|>"
_CHANNEL_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# A model of code ends an answer by padding it, or by starting another file or repository. A key overrides the names.
CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def listed(
    metadata: Mapping[str, Any], key: str, kinds: set[type], default: Any = REQUIRED, *, prefix: str = PREFIX
) -> list[Any]:
    values: list[Any] = setting(metadata, prefix + key, list, default)
    if not set(map(type, values)) <= kinds:
        raise FormatError(f"{prefix}{key} holds values of the wrong type")
    return values


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any], default_ids: Mapping[str, int]) -> None:
        self.tokens: list[str] = listed(metadata, "tokens", {str})
        self.types: list[int] = list(listed(metadata, "token_type", {int}, [1] * len(self.tokens)))
        if len(self.types) < len(self.tokens):
            raise FormatError(f"the file has {len(self.tokens)} tokens, but types for {len(self.types)}")
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))

        def special(name: str) -> int | None:
            token = setting(metadata, f"{PREFIX}{name}_token_id", int, default_ids.get(name, -1))
            return token if 0 <= token < len(self.tokens) else None

        self.bos, self.eos, self.unknown, self.padding = map(special, ("bos", "eos", "unknown", "padding"))
        self.eot = special("eot")
        self.separator = special("seperator")  # as GGUF spells it
        by_name = self._found(*_TURN_ENDS)
        by_name += [token for token in self._found("</s>") if self.types[token] != TokenType.NORMAL]  # else it is HTML
        if self._has("<|header_start|>"):  # Llama 4 then waits for a tool, where other models go on
            by_name += self._found("<|eom|>")
        for name, texts in CODE_ENDS.items():
            if special(name) is None:
                by_name += self._found(*texts)
        for token in by_name:
            self.types[token] = TokenType.CONTROL
        by_key = [*map(special, ("eos", "eot", "eom", *CODE_ENDS)), *listed(metadata, "eos_token_ids", {int}, [])]
        ends = frozenset(t for t in (*by_key, *by_name) if t is not None and 0 <= t < len(self.tokens))

        # A turn of gpt-oss or Solar is several messages. Their marks are shown, to tell reasoning from the answer.
        self.has_channels = self._has("<|return|>", "<|call|>")
        within_turn = self._found(_MESSAGE_END) if self.has_channels or self._has("<|flush|>", "<|calls|>") else []
        self.turn_ends = ends.difference(within_turn)
        self.always_shown = frozenset(within_turn + self._found(*_CHANNEL_MARKS))
        self.suppressed = [t for t in listed(metadata, "suppress_tokens", {int}, []) if 0 <= t < len(self.tokens)]

        unusual = [(text, t) for t, (text, kind) in enumerate(zip(self.tokens, self.types, strict=False)) if kind != 1]
        self.controls = {text: t for text, t in unusual if text and self.is_control(t)}
        self.added = {text: t for text, t in unusual if text and self.types[t] == TokenType.USER_DEFINED}

    def _found(self, *texts: str) -> list[int]:
        return [self.ids[text] for text in texts if text in self.ids]

    def _has(self, *texts: str) -> bool:
        return all(text in self.ids for text in texts)

    def roles(self) -> dict[str, int | None]:
        """The tokens that a chat template knows by name."""
        return {"bos": self.bos, "eos": self.eos, "unk": self.unknown, "pad": self.padding}

    def is_control(self, token: int) -> bool:
        return self.types[token] in (TokenType.CONTROL, TokenType.UNKNOWN)

    def encodable(self) -> dict[str, int]:
        """The tokens that plain text can be merged into."""
        ids = {text: token for text, token in self.ids.items() if text.isprintable() or _is_unicode(text)}
        for text in ("", *self.controls):
            ids.pop(text, None)
        return ids


def scores(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> list[float]:
    values = listed(metadata, "scores", {int, float}, [0.0] * len(vocabulary.tokens))
    if len(values) < len(vocabulary.tokens):
        raise FormatError(f"the file has {len(vocabulary.tokens)} tokens, but {len(values)} scores")
    return values


def _is_unicode(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)
