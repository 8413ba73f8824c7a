"""From transformers' tokenizer files to GGUF's keys."""

from pathlib import Path
from typing import Any

from qcandle.convert.described import FLAGS, NEVER_MERGED, Described, Token
from qcandle.convert.encoder_tokenizers import marking_starts, read_word_list
from qcandle.convert.layout import WORD_LIST
from qcandle.convert.settings import Settings
from qcandle.convert.tokenizer_files import read_json, read_sentence_piece
from qcandle.errors import FormatError
from qcandle.text.sentence_piece import SPACE
from qcandle.text.vocabulary import OWN_PREFIX, PREFIX, TokenType

_END_NAMES = ("eos", "eot", "eom")
# Special in its tokenizer, but an answer's reasoning and tool calls cannot be found without them.
_SHOWN_IN_GEMMA4 = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)


def _text(named: Any) -> Any:
    """Settings name a token by its text, or by an object that has it."""
    return named.get("content") if isinstance(named, dict) else named


def _add_listed_tokens(folder: Path, tokens: dict[int, Token], settings: Settings) -> None:
    """As in transformers, added_tokens.json counts only where tokenizer_config.json has no list of its own."""
    decoder = settings.section("added_tokens_decoder")
    for token in decoder.values:
        if not token.isdecimal():
            raise decoder.refusal(token, "but its key must be a token id")
        tokens[int(token)] = Token.added(decoder.section(token))
    if decoder.values:
        return
    named = [value for key, value in settings.values.items() if key.endswith("_token")]
    special = [_text(entry) for entry in named + settings.get("additional_special_tokens", list, [])]
    listed = Settings.read(folder / "added_tokens.json")
    for text in listed.values:
        token = listed.count(text, least=0)
        if token not in tokens or tokens[token].type == TokenType.NORMAL:
            tokens[token] = Token(text, TokenType.CONTROL if text in special else TokenType.USER_DEFINED)


def _special_ids(
    texts: list[str], around: dict[str, int], settings: Settings, config: Settings, generation: Settings
) -> dict[str, Any]:
    def candidates(name: str) -> list[int]:
        text = _text(settings.values.get(f"{name}_token"))
        ids = [around[name]] if name in around else []
        ids += [texts.index(text)] if text in texts else []
        if name == "eos":
            ids += generation.ids("eos_token_id") or config.ids("eos_token_id")
        ids = ids or config.ids(f"{name}_token_id")
        return [token for token in dict.fromkeys(ids) if 0 <= token < len(texts)]

    ends = candidates("eos")
    keys: dict[str, Any] = {f"{name}_token_id": token for name, token in zip(_END_NAMES, ends, strict=False)}
    if len(ends) > len(_END_NAMES):
        keys["eos_token_ids"] = ends
    for ours, theirs in {"bos": "bos", "unknown": "unk", "padding": "pad", "mask": "mask"}.items():
        if ids := candidates(theirs):
            keys[f"{ours}_token_id"] = ids[0]
    return keys


def _templates(folder: Path, settings: Settings) -> dict[str, str]:
    own_file = folder / "chat_template.jinja"
    stated = settings.values.get("chat_template") or Settings.read(folder / "chat_template.json").values.get(
        "chat_template"
    )
    found = own_file.read_text(encoding="utf-8") if own_file.exists() else stated or []
    named = {"default": found} if isinstance(found, str) else {entry["name"]: entry["template"] for entry in found}
    return {f"tokenizer.chat_template.{name}".removesuffix(".default"): source for name, source in named.items()}


def _described(folder: Path, settings: Settings) -> Described:
    if (folder / "tokenizer.json").exists():
        return read_json(folder / "tokenizer.json", settings)
    if (folder / "tokenizer.model").exists():
        return read_sentence_piece(folder / "tokenizer.model", settings)
    if (folder / WORD_LIST).exists():
        return read_word_list(folder / WORD_LIST, settings)
    raise FormatError(f"{folder} has neither tokenizer.json, tokenizer.model nor {WORD_LIST}")


def _is_marks(token: Token) -> bool:
    """Gemma has runs of spaces as added tokens, written with marks."""
    return token.type == TokenType.USER_DEFINED and not token.text.strip(SPACE)


def _spell_spaces(described: Described) -> None:
    """GGUF looks for added tokens in the plain text."""
    for index, token in described.tokens.items():
        if _is_marks(token):
            described.tokens[index] = token._replace(text=token.text.replace(SPACE, " "))


def _as_gemma4(described: Described) -> None:
    """It keeps its merges, and always gets a BOS, which some of its tokenizer files leave to the chat template."""
    described.keys |= {"model": "gemma4", "merges": described.merges, "add_bos_token": True}
    for index, token in described.tokens.items():
        if token.text in _SHOWN_IN_GEMMA4:
            described.tokens[index] = token._replace(type=TokenType.USER_DEFINED)
        elif _is_marks(token):
            described.tokens[index] = token._replace(type=TokenType.NORMAL)


def vocabulary_metadata(
    folder: Path, size: int, config: Settings, generation: Settings, *, is_gemma4: bool = False
) -> dict[str, Any]:
    """`size` is the number of embeddings. An added token beyond them cannot be fed, so its text stays text."""
    stated = Settings.read(folder / "tokenizer_config.json")
    settings = Settings(Settings.read(folder / "special_tokens_map.json").values | stated.values, stated.place)
    described = _described(folder, settings)
    _add_listed_tokens(folder, described.tokens, settings)
    if described.keys["model"] == "llama" and not described.keys["add_space_prefix"]:
        if is_gemma4 and described.merges:
            _as_gemma4(described)
        else:
            _spell_spaces(described)
    if any(token >= size and entry.type == TokenType.NORMAL for token, entry in described.tokens.items()):
        raise FormatError(f"the tokenizer has {len(described.tokens)} tokens, but the model has embeddings for {size}")
    tokens = [described.tokens.get(t) or Token(f"[PAD{t}]", TokenType.UNUSED, NEVER_MERGED) for t in range(size)]
    texts = [token.text for token in tokens]

    keys = described.keys | {"tokens": texts, "token_type": [int(token.type) for token in tokens]}
    if keys["model"] == "bert":
        keys["tokens"] = list(map(marking_starts, tokens))
    if keys["model"] in ("llama", "t5"):
        keys["scores"] = [token.score for token in tokens]
    for name in ("bos", "eos"):
        if name not in described.around and (flag := settings.get(f"add_{name}_token", bool, None)) is not None:
            keys[f"add_{name}_token"] = flag
    keys |= _special_ids(texts, described.around, settings, config, generation)
    if suppressed := [token for token in generation.ids("suppress_tokens") if 0 <= token < size]:
        keys["suppress_tokens"] = suppressed
    own_keys = dict(described.own_keys)
    for name in FLAGS:
        if flagged := [index for index, token in enumerate(tokens) if name in token.flags]:
            own_keys[f"{name}_token_ids"] = flagged
    metadata = {PREFIX + key: value for key, value in keys.items()}
    return metadata | {OWN_PREFIX + key: value for key, value in own_keys.items()} | _templates(folder, settings)
