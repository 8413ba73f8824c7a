"""The kinds of tokenizer that encoders have: BERT's WordPiece, and XLM-RoBERTa's Unigram."""

from base64 import b64decode
from pathlib import Path
from typing import Any

import numpy as np

from qcandle.convert.described import Described, Token, steps, unsupported
from qcandle.convert.settings import Settings
from qcandle.errors import FormatError
from qcandle.text.sentence_piece import SPACE
from qcandle.text.vocabulary import TokenType

_GOES_ON = "##"
_BERTS_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_BERTS_CLASSES = ("BertTokenizer", "BertTokenizerFast")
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


def _casing(settings: Settings, lowercase: bool, strip_accents: bool | None) -> dict[str, Any]:
    """As in transformers, BERT's own class puts tokenizer_config.json before what else is said."""
    if settings.get("tokenizer_class", str, _BERTS_CLASSES[0]) in _BERTS_CLASSES:
        settings.only("tokenize_chinese_chars", [True])
        lowercase = settings.get("do_lower_case", bool, lowercase)
        strip_accents = settings.get("strip_accents", bool, strip_accents)
    return {
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }


def read_word_list(path: Path, settings: Settings) -> Described:
    """Older checkpoints have only a token on each line."""
    settings.only("tokenizer_class", _BERTS_CLASSES)
    settings.only("do_basic_tokenize", [True])
    texts = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    if missing := [text for text in _BERTS_SPECIALS if text not in texts]:
        raise FormatError(f"{path.name} has no {missing[0]}")
    tokens = [Token(text, TokenType.CONTROL if text in _BERTS_SPECIALS else TokenType.NORMAL) for text in texts]
    padding, unknown, opening, closing, mask = map(texts.index, _BERTS_SPECIALS)
    ids = {"padding": padding, "unknown": unknown, "seperator": closing, "mask": mask}
    keys: dict[str, Any] = {f"{name}_token_id": token for name, token in ids.items()}
    keys |= {"model": "bert", "add_bos_token": True, "add_eos_token": True, "add_sep_token": False}
    return Described(
        dict(enumerate(tokens)), keys | _casing(settings, True, None), around={"bos": opening, "eos": closing}
    )


def read_word_piece(file: Settings, settings: Settings) -> Described:
    model = file.section("model")
    model.only("continuing_subword_prefix", [_GOES_ON])
    model.only("max_input_chars_per_word", [100])
    _only_step(file, "pre_tokenizer", "BertPreTokenizer")
    normalizer = _only_step(file, "normalizer", "BertNormalizer")
    normalizer.only("clean_text", [True])
    normalizer.only("handle_chinese_chars", [True])
    ids = model.get("vocab", dict)
    keys = {"model": "bert", "unknown_token_id": ids[model.get("unk_token", str)]}
    keys |= _casing(settings, normalizer.get("lowercase", bool, True), normalizer.get("strip_accents", bool, None))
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
