"""The two kinds of file that hold a checkpoint's tokenizer: tokenizer.json, and SentencePiece's tokenizer.model."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from qcandle.convert.described import NEVER_MERGED, Described, Token, steps, unsupported
from qcandle.convert.encoder_tokenizers import read_unigram, read_word_piece
from qcandle.convert.settings import Settings
from qcandle.errors import FormatError
from qcandle.text.sentence_piece import BYTE_TOKENS, SPACE
from qcandle.text.splitting import SPLITTINGS
from qcandle.text.vocabulary import TokenType

# GGUF names a splitting, and tokenizer.json spells one out. The name is the one that cuts this text the same way.
_PROBE = (
    "I'm HERE'S camelCase  x=12345678 $5.50!?\n\n/a\t(b)`c`/\n/ e\u0301te\u0301 नमस्ते 你好 42\r\n   "
    "Ankara'da   7        end  "
)
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_NFC = {"type": "NFC"}


def read_sentence_piece(path: Path, settings: Settings) -> Described:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as proto

    try:
        model = proto.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    trainer = model.trainer_spec
    normalizer = model.normalizer_spec
    refused = {
        "a model_type other than BPE": trainer.model_type != proto.TrainerSpec.BPE,
        "no byte_fallback": not trainer.byte_fallback,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        f"the normalizer {normalizer.name!r}": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
    }
    for setting, is_there in refused.items():
        if is_there:
            raise FormatError(f"{path.name} has {setting}, which is not supported")
    tokens = {token: Token(piece.piece, TokenType(piece.type), piece.score) for token, piece in enumerate(model.pieces)}
    keys = {"model": "llama", "add_space_prefix": settings.get("add_prefix_space", bool, normalizer.add_dummy_prefix)}
    is_legacy = settings.get("legacy", bool, True)
    return Described(tokens, keys, {} if is_legacy else {"space_after_special": False, "space_before_space": False})


def _read_spaces(described: Described, normalizers: list[dict[str, Any]], splits: list[dict[str, Any]]) -> None:
    """Llama's kind marks spaces in a normalizer, or else in a pre-tokenizer that adds one less often."""
    if _REPLACE_SPACES in normalizers:  # Gemma's then splits at the spaces, of which none is left
        splits = [step for step in splits if step.get("pattern") != _REPLACE_SPACES["pattern"] or step["invert"]]
    for step in normalizers:
        if step not in (_PREPEND_SPACE, _REPLACE_SPACES):
            raise unsupported("normalizer", step)
    if not splits and _REPLACE_SPACES not in normalizers:
        raise FormatError("tokenizer.json has byte_fallback, but no normalizer or pre_tokenizer that marks spaces")
    described.keys |= {"model": "llama", "add_space_prefix": _PREPEND_SPACE in normalizers}
    for step in splits:
        if step["type"] != "Metaspace" or step["replacement"] != SPACE:
            raise unsupported("pre_tokenizer", step)
        if step.get("split", True) and any(SPACE in token.text[1:] for token in described.tokens.values()):
            raise unsupported("pre_tokenizer", step | {"split": True})
        scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
        if scheme != "never" and _PREPEND_SPACE not in normalizers:
            described.keys["add_space_prefix"] = True
            described.own_keys |= {"space_after_special": scheme == "always", "space_before_space": False}


def _splitting_name(file: Settings, tokenizer: Any, whole_words: bool) -> str:
    """A name also says whether whole words are looked up, so one that agrees in that comes first."""

    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(_PROBE)]

    for step in steps(file.values.get("pre_tokenizer")):
        Settings(step, f"{file.place}pre_tokenizer.").only("add_prefix_space", [False])
    theirs = tokenizer.pre_tokenizer and words(tokenizer.pre_tokenizer)
    for name in sorted(SPLITTINGS, key=lambda name: SPLITTINGS[name].whole_words != whole_words):
        if words(SPLITTINGS[name].pre_tokenizer()) == theirs:
            return name
    raise file.refusal("pre_tokenizer", "which splits in a way that has no GGUF name")


def _around(file: Settings, tokenizer: Any) -> dict[str, int]:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoding = tokenizer.encode("a")
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    sides = {"bos": encoding.ids[: own[0]], "eos": encoding.ids[own[-1] + 1 :]}
    if any(len(ids) > 1 for ids in sides.values()):
        raise file.refusal("post_processor", "but at most one token can go before a text, and one after")
    return {name: ids[0] for name, ids in sides.items() if ids}


def _between(tokenizer: Any, around: dict[str, int]) -> dict[str, Any]:
    """A cross-encoder's two texts are parted by the closing token: once in BERT, and twice in RoBERTa."""
    encoding = tokenizer.encode("a", "a")
    added = [token for token, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True) if is_added]
    if len(around) < 2 or added[1:-1] not in ([around["eos"]], [around["eos"]] * 2):
        return {}
    return {"seperator_token_id": around["eos"], "add_sep_token": len(added[1:-1]) == 2}  # as GGUF spells it


def _read_byte_pairs(file: Settings, tokenizer: Any) -> Described:
    model = file.section("model")
    model.only("dropout", [0])
    model.only("continuing_subword_prefix", [""])
    model.only("end_of_word_suffix", [""])
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", list)]
    scores = {left + right: -float(rank) for rank, (left, right) in reversed(list(enumerate(merges)))}
    bytes_ = set(BYTE_TOKENS if model.get("byte_fallback", bool, False) else ())
    tokens = {
        token: Token(piece, TokenType.BYTE if piece in bytes_ else TokenType.NORMAL, scores.get(piece, NEVER_MERGED))
        for piece, token in model.get("vocab", dict).items()
    }
    described = Described(tokens, {}, merges=[" ".join(merge) for merge in merges])

    normalizers = list(steps(file.values.get("normalizer")))
    if _NFC in normalizers:
        described.keys["normalizer.nfc"] = True
        normalizers = [step for step in normalizers if step != _NFC]
    if bytes_:
        model.only("ignore_merges", [False])
        _read_spaces(described, normalizers, list(steps(file.values.get("pre_tokenizer"))))
    elif normalizers:
        raise unsupported("normalizer", normalizers[0])
    else:
        whole_words = model.get("ignore_merges", bool, False)
        pre = _splitting_name(file, tokenizer, whole_words)
        if SPLITTINGS[pre].whole_words != whole_words:
            described.own_keys["ignore_merges"] = whole_words
        described.keys |= {"model": "gpt2", "pre": pre, "merges": described.merges}
    return described


def read_json(path: Path, settings: Settings) -> Described:
    file = Settings.read(path)
    try:
        tokenizer: Any = Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no class of its own
        raise FormatError(f"{path} is damaged: {error}") from None
    file.section("model").only("type", ["BPE", "WordPiece", "Unigram"])
    match type(tokenizer.model).__name__:  # which older files do not state
        case "WordPiece":
            described = read_word_piece(file, settings)
        case "Unigram":
            described = read_unigram(file)
        case _:
            described = _read_byte_pairs(file, tokenizer)
    around = described.around = _around(file, tokenizer)
    described.keys |= {f"add_{name}_token": name in around for name in ("bos", "eos")} | _between(tokenizer, around)
    for entry in file.get("added_tokens", list, []):
        added = Token.added(Settings(entry, f"{file.place}added_tokens."))
        described.tokens[tokenizer.token_to_id(added.text)] = added
    return described
