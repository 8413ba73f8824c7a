"""From transformers' tokenizer files to GGUF's keys."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from qcandle.errors import FormatError
from qcandle.text.sentence_piece import BYTE_TOKENS, SPACE
from qcandle.text.splitting import SPLITTINGS
from qcandle.text.vocabulary import PREFIX, TokenType

# GGUF names a splitting, and tokenizer.json spells one out. The name is the one that cuts this text the same way.
_PROBE = "I'm HERE'S camelCase  x=12345678 $5.50!?\n\n/a\t(b)`c`/\n/ e\u0301te\u0301 नमस्ते 你好 42\r\n   end  "

Tokens = dict[int, tuple[str, TokenType, float]]  # id: (text, type, score)


def _from_sentence_piece(path: Path) -> tuple[Tokens, dict[str, Any]]:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as proto

    try:
        model = proto.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    tokens = {token: (piece.piece, TokenType(piece.type), piece.score) for token, piece in enumerate(model.pieces)}
    return tokens, {"model": "llama", "add_space_prefix": model.normalizer_spec.add_dummy_prefix}


def _splitting_name(tokenizer: Any, whole_words: bool) -> str:
    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(_PROBE)]

    for name, splitting in SPLITTINGS.items():
        if splitting.whole_words == whole_words and words(splitting.pre_tokenizer()) == words(tokenizer.pre_tokenizer):
            return name
    raise FormatError("tokenizer.json splits text in a way that qcandle has no GGUF name for")


def _from_json(path: Path) -> tuple[Tokens, dict[str, Any]]:
    text = path.read_text(encoding="utf-8")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library has no class of its own
        raise FormatError(f"{path} is damaged: {error}") from None
    model = json.loads(text)["model"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    scores = {left + right: -float(rank) for rank, (left, right) in reversed(list(enumerate(merges)))}
    bytes_ = set(BYTE_TOKENS if model.get("byte_fallback") else ())
    tokens = {
        token: (piece, TokenType.BYTE if piece in bytes_ else TokenType.NORMAL, scores.get(piece, -1e9))
        for piece, token in model["vocab"].items()
    }
    for token, added in tokenizer.get_added_tokens_decoder().items():
        tokens[token] = added.content, TokenType.CONTROL if added.special else TokenType.USER_DEFINED, 0.0
    plain = tokenizer.encode("a", add_special_tokens=False)
    keys: dict[str, Any] = {"add_bos_token": tokenizer.encode("a").ids[0] != plain.ids[0]}
    if bytes_:
        return tokens, keys | {"model": "llama", "add_space_prefix": plain.tokens[0].startswith(SPACE)}
    pre = _splitting_name(tokenizer, model.get("ignore_merges", False))
    return tokens, keys | {"model": "gpt2", "pre": pre, "merges": [" ".join(merge) for merge in merges]}


def _templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    own_file = folder / "chat_template.jinja"
    found = own_file.read_text(encoding="utf-8") if own_file.exists() else settings.get("chat_template") or []
    named = {"default": found} if isinstance(found, str) else {entry["name"]: entry["template"] for entry in found}
    return {f"tokenizer.chat_template.{name}".removesuffix(".default"): source for name, source in named.items()}


def vocabulary_metadata(
    folder: Path, size: int, config: dict[str, Any], settings: dict[str, Any], ends: int | list[int] | None
) -> dict[str, Any]:
    """`size` is the number of embeddings; `settings` is tokenizer_config.json; `ends` are generation's end ids."""
    if (folder / "tokenizer.json").exists():
        tokens, keys = _from_json(folder / "tokenizer.json")
    elif (folder / "tokenizer.model").exists():
        tokens, keys = _from_sentence_piece(folder / "tokenizer.model")
        for token, added in settings.get("added_tokens_decoder", {}).items():
            tokens[int(token)] = (
                added["content"],
                TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
                0.0,
            )
    else:
        raise FormatError(f"{folder} has neither tokenizer.json nor tokenizer.model")
    texts, types, scores = zip(
        *(tokens.get(t, (f"[PAD{t}]", TokenType.UNUSED, -1e9)) for t in range(size)), strict=True
    )
    keys |= {"tokens": texts, "token_type": [int(kind) for kind in types]}
    keys |= {"scores": scores} if keys["model"] == "llama" else {}
    keys |= {key: settings[key] for key in ("add_bos_token", "add_eos_token") if settings.get(key) is not None}

    def special(name: str) -> Any:
        given = settings.get(f"{name}_token")
        text = given["content"] if isinstance(given, dict) else given
        return texts.index(text) if text in texts else config.get(f"{name}_token_id")

    listed = [t for group in (special("eos"), ends) for t in (group if isinstance(group, list) else [group])]
    ids = dict(zip(("eos", "eot", "eom"), dict.fromkeys(t for t in listed if t is not None), strict=False))
    ids |= {"bos": special("bos"), "unknown": special("unk"), "padding": special("pad")}
    keys |= {f"{name}_token_id": token for name, token in ids.items() if isinstance(token, int) and 0 <= token < size}
    return {PREFIX + key: value for key, value in keys.items()} | _templates(folder, settings)
