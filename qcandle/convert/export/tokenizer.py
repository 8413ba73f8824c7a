"""From a file's vocabulary to a tokenizer.json that gives the ids that qcandle gives."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Published

from qcandle.errors import FormatError
from qcandle.text.byte_pairs import BytePairs, usable_merges
from qcandle.text.character_pairs import CharacterPairs
from qcandle.text.sentence_piece import BYTE_TOKENS, SPACE, SentencePiece
from qcandle.text.tokenizer import Tokenizer
from qcandle.text.unigram import Unigram
from qcandle.text.vocabulary import TokenType, Vocabulary
from qcandle.text.word_piece import GOES_ON, WordPiece


def _pieces(vocabulary: Vocabulary) -> dict[str, int]:
    """In order of id, up to the padding at the end. A token whose text is taken, or is no text, gets a name."""
    texts = {token: text for text, token in (vocabulary.encodable() | vocabulary.controls).items()}
    last = max((token for token in texts if vocabulary.types[token] != TokenType.UNUSED), default=0)
    return {texts.get(token, f"[UNUSED {token}]"): token for token in range(last + 1)}


def _unknown(vocabulary: Vocabulary, pieces: Mapping[str, int]) -> str | None:
    return next((text for text, token in pieces.items() if token == vocabulary.unknown), None)


def _byte_pairs(scheme: BytePairs) -> Any:
    merges = usable_merges(scheme._merges, scheme.vocabulary.encodable())
    published = Published(models.BPE(_pieces(scheme.vocabulary), merges, ignore_merges=scheme._whole_words))
    if dropped := scheme._splitting.dropped:
        published.normalizer = normalizers.Replace(Regex(dropped), "")
    published.pre_tokenizer = scheme._pre_tokenizer()
    published.decoder = decoders.ByteLevel()
    return published


def _merges_by_score(scheme: SentencePiece) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a token, the best first, and of equals the leftmost."""
    ids = scheme.vocabulary.encodable()
    for text in (*BYTE_TOKENS, *scheme.vocabulary.added):
        ids.pop(text, None)
    cuts = ((text[:cut], text[cut:]) for text in ids for cut in range(1, len(text)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    return sorted(merges, key=lambda pair: (-scheme._scores[ids["".join(pair)]], -len(pair[0]), -len(pair[1])))


def _with_marked_spaces(scheme: SentencePiece | CharacterPairs, merges: list[tuple[str, str]]) -> Any:
    pieces = _pieces(scheme.vocabulary)
    unknown = {"unk_token": text} if (text := _unknown(scheme.vocabulary, pieces)) else {}
    published = Published(models.BPE(pieces, merges, byte_fallback=True, **unknown))
    published.normalizer = normalizers.Replace(" ", SPACE)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    published.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if scheme.adds_space else steps)
    return published


def _metaspace(tokenizer: Tokenizer, *, split: bool) -> Any:
    """It adds no space before another."""
    where = "always" if tokenizer._space_after_special else "first"
    return pre_tokenizers.Metaspace(SPACE, where if tokenizer._scheme.adds_space else "never", split)


def _sentence_piece(scheme: SentencePiece, tokenizer: Tokenizer) -> Any:
    published = _with_marked_spaces(scheme, _merges_by_score(scheme))
    if scheme.adds_space and not scheme._space_before_space:
        published.pre_tokenizer = _metaspace(tokenizer, split=False)
    elif scheme.adds_space and tokenizer._space_after_special:
        published.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), published.normalizer])
    elif scheme.adds_space:
        raise FormatError("tokenizer.json cannot have space_before_space without space_after_special")
    return published


def _character_pairs(scheme: CharacterPairs, tokenizer: Tokenizer) -> Any:
    merges = usable_merges(scheme._merges, scheme.vocabulary.encodable())
    published = _with_marked_spaces(scheme, merges)
    steps = [_metaspace(tokenizer, split=False)] if scheme.adds_space else []
    if any("\n" in text and text.strip("\n") for text in map("".join, merges)):  # or lines stay apart by themselves
        steps.append(scheme._pre_tokenizer())
    if steps:
        published.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return published


def _word_piece(scheme: WordPiece) -> Any:
    def as_bert_has_it(text: str, token: int) -> str:
        if scheme.vocabulary.is_control(token):
            return text
        return text.removeprefix(SPACE) if text.startswith(SPACE) else GOES_ON + text

    pieces = {as_bert_has_it(text, token): token for text, token in _pieces(scheme.vocabulary).items()}
    published = Published(models.WordPiece(pieces, unk_token=_unknown(scheme.vocabulary, pieces) or "[UNK]"))
    published.normalizer = scheme._normalizer
    published.pre_tokenizer = scheme._pre_tokenizer()
    published.decoder = decoders.WordPiece()
    return published


def _unigram(scheme: Unigram, tokenizer: Tokenizer) -> Any:
    scored = [(text, scheme._scores[token]) for text, token in _pieces(scheme.vocabulary).items()]
    published = Published(models.Unigram(scored, scheme.vocabulary.unknown))
    if scheme._charsmap:
        published.normalizer = scheme._normalizer
    if scheme._joins_spaces and not scheme.adds_space:
        raise FormatError("tokenizer.json cannot have remove_extra_whitespaces without add_space_prefix")
    steps = [pre_tokenizers.WhitespaceSplit()] if scheme._joins_spaces else []
    published.pre_tokenizer = pre_tokenizers.Sequence([*steps, _metaspace(tokenizer, split=True)])
    published.decoder = decoders.Metaspace(SPACE, "always" if scheme.adds_space else "never")
    return published


def _for_plain_text(tokenizer: Tokenizer) -> Any:
    match scheme := tokenizer._scheme:
        case BytePairs():
            return _byte_pairs(scheme)
        case SentencePiece():
            return _sentence_piece(scheme, tokenizer)
        case CharacterPairs() if type(scheme) is CharacterPairs:
            return _character_pairs(scheme, tokenizer)
        case WordPiece():
            return _word_piece(scheme)
        case Unigram():
            return _unigram(scheme, tokenizer)
    raise FormatError("qcandle cannot write mmBERT's way of splitting text as a tokenizer.json")


def _added_tokens(tokenizer: Tokenizer) -> list[Any]:
    vocabulary = tokenizer._vocabulary
    edges = tokenizer._edges
    return [
        AddedToken(
            text,
            single_word=token in edges.whole_words,
            lstrip=token in edges.strips_before,
            rstrip=token in edges.strips_after,
            normalized=False,
            special=vocabulary.is_control(token),
        )
        for text, token in (vocabulary.added | vocabulary.controls).items()
    ]


def _frame(tokenizer: Tokenizer, published: Any, token_types: int) -> Any:
    """The tokens around one text, and around two. A template's own names for them are safe from its syntax."""
    if not (tokenizer._opening or tokenizer._closing):
        return None
    given = {"opening": tokenizer._opening, "closing": tokenizer._closing, "reopening": tokenizer._reopening}
    absent = {name for name, ids in given.items() if not ids}
    second_type = 0 if tokenizer._reopening or token_types < 2 else 1
    single = [part for part in ("opening", "$A", "closing") if part not in absent]
    second = [f"{part}:{second_type}" for part in ("reopening", "$B", "closing") if part not in absent]
    specials = [
        {"id": name, "ids": ids, "tokens": [published.id_to_token(ids[0]) or name]}
        for name, ids in given.items()
        if ids
    ]
    return processors.TemplateProcessing(single, single + second, specials)


def tokenizer_json(tokenizer: Tokenizer, token_types: int) -> str:
    published = _for_plain_text(tokenizer)
    if tokenizer._composes:
        later = [published.normalizer] if published.normalizer else []
        published.normalizer = normalizers.Sequence([normalizers.NFC(), *later])
    published.add_tokens(_added_tokens(tokenizer))
    if frame := _frame(tokenizer, published, token_types):
        published.post_processor = frame
    return str(published.to_str())
