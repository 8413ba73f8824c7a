"""The kinds of tokenizer.json that encoders have: BERT's WordPiece, and XLM-RoBERTa's Unigram."""

from base64 import b64decode
from typing import Any

import numpy as np

from qcandle.convert.described import Described, Token, steps, unsupported
from qcandle.convert.settings import Settings
from qcandle.text.sentence_piece import SPACE
from qcandle.text.vocabulary import TokenType

_GOES_ON = "##"
_RUN_OF_SPACES = {"Regex": " {2,}"}


def marking_starts(token: Token) -> str:
    """BERT marks the pieces that go on with a word, and GGUF those that start one."""
    if token.type == TokenType.CONTROL:
        return token.text
    return token.text.removeprefix(_GOES_ON) if token.text.startswith(_GOES_ON) else SPACE + token.text


def _only_step(file: Settings, stage: str, kind: str) -> Settings:
    found = list(steps(file.values.get(stage)))
    if [step["type"] for step in found] != [kind]:
        raise file.refusal(stage, f"but only {kind} is supported with this model")
    return Settings(found[0], f"{file.place}{stage}.")


def read_word_piece(file: Settings) -> Described:
    model = file.section("model")
    model.only("continuing_subword_prefix", [_GOES_ON])
    model.only("max_input_chars_per_word", [100])
    _only_step(file, "pre_tokenizer", "BertPreTokenizer")
    normalizer = _only_step(file, "normalizer", "BertNormalizer")
    normalizer.only("clean_text", [True])
    normalizer.only("handle_chinese_chars", [True])
    lowercase = normalizer.get("lowercase", bool, True)
    ids = model.get("vocab", dict)
    keys = {
        "model": "bert",
        "unknown_token_id": ids[model.get("unk_token", str)],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": normalizer.get("strip_accents", bool, lowercase),
    }
    return Described({token: Token(text, TokenType.NORMAL) for text, token in ids.items()}, keys)


def _spacing(file: Settings) -> dict[str, Any]:
    """Each version of transformers spells SentencePiece's treatment of spaces in other steps."""
    keys: dict[str, Any] = {"remove_extra_whitespaces": False}
    for step in steps(file.values.get("normalizer")):
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": str(encoded)}:
                keys["precompiled_charsmap"] = np.frombuffer(b64decode(encoded), np.uint8).tolist()
            case {"type": "Replace"} if step["pattern"] == _RUN_OF_SPACES and step["content"] in (" ", SPACE):
                keys["remove_extra_whitespaces"] = True
            case {"type": "Strip"}:
                keys["remove_extra_whitespaces"] = True
            case _:
                raise unsupported("normalizer", step)
    for step in steps(file.values.get("pre_tokenizer")):
        match step:
            case {"type": "WhitespaceSplit"}:
                keys["remove_extra_whitespaces"] = True
            case {"type": "Metaspace"} if step["replacement"] == SPACE:
                keys["add_space_prefix"] = step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never"
            case _:
                raise unsupported("pre_tokenizer", step)
    if "add_space_prefix" not in keys:
        raise file.refusal("pre_tokenizer", "but a Unigram model needs Metaspace")
    return keys


def read_unigram(file: Settings) -> Described:
    model = file.section("model")
    model.only("byte_fallback", [False])
    pieces = model.get("vocab", list)
    tokens = {token: Token(text, TokenType.NORMAL, score) for token, (text, score) in enumerate(pieces)}
    return Described(tokens, {"model": "t5", "unknown_token_id": model.count("unk_id", least=0)} | _spacing(file))
