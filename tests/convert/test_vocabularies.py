"""A converted tokenizer gives the ids that `tokenizers` does, or is refused by the setting's name."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support.checkpoints import unigram, word_piece, write_checkpoint, write_json
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors

import qcandle
from qcandle import QcandleError
from qcandle.convert.settings import Settings
from qcandle.convert.vocabularies import vocabulary_metadata
from qcandle.text.splitting import SPLITTINGS

TEXTS = [
    "hello w",
    " hello",
    "e\u0301 \u1112\u1161\u11ab \u212b",
    "a \u3000<x>\n hello",
    "<x>hello <x>  <x> w<x>",
    "<x> he",
    "He\u0301llo,  the lower   wall ",
]


def converted(folder, size=400, **options):
    """Through a file, where each key must have a type."""
    nothing = Settings({}, "")
    qcandle.save(folder / "v.gguf", {}, vocabulary_metadata(folder, size, nothing, nothing, **options))
    return qcandle.Tokenizer.from_file(folder / "v.gguf")


def assert_same_ids(folder, theirs, **options):
    theirs.save(str(folder / "tokenizer.json"))
    ours = converted(folder, **options)
    assert [ours.encode(text, parse_special=True) for text in TEXTS] == [theirs.encode(text).ids for text in TEXTS]


@pytest.fixture
def byte_level(tmp_path):
    write_checkpoint(tmp_path)
    return tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))


@pytest.mark.parametrize("name", {splitting.patterns: name for name, splitting in SPLITTINGS.items()}.values())
def test_no_splitting_is_taken_for_another(tmp_path, byte_level, name):
    byte_level.pre_tokenizer = SPLITTINGS[name].pre_tokenizer()
    byte_level.model.ignore_merges = SPLITTINGS[name].whole_words
    byte_level.save(str(tmp_path / "tokenizer.json"))
    nothing = Settings({}, "")
    found = vocabulary_metadata(tmp_path, 400, nothing, nothing)["tokenizer.ggml.pre"]
    assert SPLITTINGS[found].patterns == SPLITTINGS[name].patterns


@pytest.mark.parametrize("name", ["minicpm5", "qwen2"])
@pytest.mark.parametrize("ignore_merges", [False, True])
def test_any_splitting_may_take_whole_words_or_not(tmp_path, name, ignore_merges):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "he", "hello"]  # no merge leads to the last
    ids = {text: token for token, text in enumerate(tokens)}
    theirs = tokenizers.Tokenizer(models.BPE(ids, [("h", "e")], ignore_merges=ignore_merges))
    theirs.pre_tokenizer = SPLITTINGS[name].pre_tokenizer()
    assert_same_ids(tmp_path, theirs)


def test_nfc(tmp_path, byte_level):
    byte_level.normalizer = normalizers.Sequence([normalizers.NFC()])
    assert_same_ids(tmp_path, byte_level)


@pytest.mark.parametrize("flags", ["lstrip", "rstrip", "single_word", "lstrip rstrip special"])
def test_what_an_added_token_does_beside_it(tmp_path, byte_level, flags):
    byte_level.add_tokens([AddedToken("<x>", **dict.fromkeys(flags.split(), True))])
    assert_same_ids(tmp_path, byte_level)


def test_tokens_before_and_after_a_text(tmp_path, byte_level):
    around = [("<|im_end|>", 261), ("<|im_start|>", 260)]
    byte_level.post_processor = processors.TemplateProcessing("<|im_end|> $A <|im_start|>", special_tokens=around)
    write_json(tmp_path / "tokenizer_config.json", {"add_eos_token": False, "eos_token": "<|im_end|>"})
    assert_same_ids(tmp_path, byte_level)


@pytest.mark.parametrize("normalizing", [{}, {"lowercase": False}, {"strip_accents": False}])
def test_word_pieces(tmp_path, normalizing):
    assert_same_ids(tmp_path, word_piece(**normalizing))


@pytest.mark.parametrize("file", ["vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize("lowercase", [False, True])
def test_berts_casing_is_in_its_settings(tmp_path, file, lowercase):
    other = word_piece(lowercase=not lowercase)
    other.model.save(str(tmp_path)) if file == "vocab.txt" else other.save(str(tmp_path / file))
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": lowercase})
    theirs = word_piece(lowercase=lowercase)
    assert [converted(tmp_path).encode(text) for text in TEXTS] == [theirs.encode(text).ids for text in TEXTS]


def test_unigrams(tmp_path):
    theirs = unigram()
    assert_same_ids(tmp_path, theirs)
    trained = write_sentence_piece(tmp_path, normalization_rule_name="nfkc").serialized_model_proto()
    theirs.normalizer = normalizers.Precompiled(ModelProto.FromString(trained).normalizer_spec.precompiled_charsmap)
    assert_same_ids(tmp_path, theirs)
    assert converted(tmp_path).encode("\uff41") == theirs.encode("a").ids


@pytest.mark.parametrize(
    ("make", "stage", "value", "saying"),
    [
        (word_piece, "normalizer", normalizers.BertNormalizer(handle_chinese_chars=False), "handle_chinese_chars"),
        (word_piece, "normalizer", normalizers.NFKC(), "NFKC"),
        (word_piece, "pre_tokenizer", pre_tokenizers.Whitespace(), "Whitespace"),
        (unigram, "normalizer", normalizers.Lowercase(), "Lowercase"),
        (unigram, "normalizer", normalizers.Replace("``", '"'), "Replace"),
        (unigram, "pre_tokenizer", pre_tokenizers.WhitespaceSplit(), "needs Metaspace"),
    ],
)
def test_what_an_encoders_tokenizer_cannot_have_is_named(tmp_path, make, stage, value, saying):
    theirs = make()
    setattr(theirs, stage, value)
    theirs.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(QcandleError, match=saying):
        converted(tmp_path)


@pytest.mark.parametrize("is_gemma4", [False, True])
def test_gemmas_runs_of_spaces(tmp_path, is_gemma4):
    merges = [("▁", "▁"), ("▁▁", "▁"), ("h", "e"), ("▁", "he"), ("l", "l")]
    tokens = ["<unk>", "<eos>", "<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁helo", *map("".join, merges)]
    theirs = tokenizers.Tokenizer(models.BPE({text: n for n, text in enumerate(tokens)}, merges, byte_fallback=True))
    theirs.normalizer = normalizers.Replace(" ", "▁")
    theirs.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    theirs.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    theirs.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁")])
    theirs.add_special_tokens(["<bos>", "<|channel>"])
    assert_same_ids(tmp_path, theirs, is_gemma4=is_gemma4)
    shown = "<|channel>" if is_gemma4 else ""
    assert converted(tmp_path, is_gemma4=is_gemma4).decode(theirs.encode("<|channel>a   he").ids) == f"{shown}a   he"


@pytest.mark.parametrize("scheme", ["first", "always", "never", None])
def test_where_llamas_kind_adds_a_space(tmp_path, scheme):
    merges = [("h", "e"), ("▁", "he"), ("l", "l"), ("▁", "▁")]
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁helo", *map("".join, merges)]
    theirs = tokenizers.Tokenizer(models.BPE({text: n for n, text in enumerate(tokens)}, merges, byte_fallback=True))
    if scheme:
        theirs.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        theirs.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    theirs.add_special_tokens(["<x>"])
    assert_same_ids(tmp_path, theirs)


@pytest.mark.parametrize(
    ("stage", "value", "saying"),
    [
        ("normalizer", normalizers.Lowercase(), "normalizer is .*Lowercase"),
        ("normalizer", normalizers.Sequence([normalizers.NFC(), normalizers.NFKC()]), "NFKC"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "add_prefix_space"),
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "pre_tokenizer is .*Whitespace"),
        ("model", models.BPE({"a": 0}, [], dropout=0.1), "dropout"),
        ("model", models.BPE({"a": 0}, [], end_of_word_suffix="</w>"), "end_of_word_suffix"),
        ("model", models.WordLevel({"a": 0}, "a"), "WordLevel"),
        ("post_processor", processors.TemplateProcessing("a a $A", special_tokens=[("a", 97)]), "post_processor"),
    ],
)
def test_what_cannot_be_applied_is_named(tmp_path, byte_level, stage, value, saying):
    setattr(byte_level, stage, value)
    byte_level.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(QcandleError, match=saying):
        converted(tmp_path)


def write_sentence_piece(folder, **changes):
    model = io.BytesIO()
    options = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False} | changes
    lines = iter(["hello world, hello there"] * 3)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=280, byte_fallback=True, minloglevel=2, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_added_tokens_json(tmp_path):
    hello = write_sentence_piece(tmp_path).encode("hello")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<stop>": 280, "<x>": 281}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}))
    ours = converted(tmp_path)
    assert ours.encode("hello<x>hello<stop>", parse_special=True) == [1, *hello, 281, *hello, 280]
    assert ours.decode([280, 281]) == "<x>"


@pytest.mark.parametrize(
    ("changes", "saying"),
    [({"normalization_rule_name": "nfkc"}, "nfkc"), ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces")],
)
def test_a_sentence_piece_setting_that_cannot_be_applied_is_named(tmp_path, changes, saying):
    write_sentence_piece(tmp_path, **changes)
    with pytest.raises(QcandleError, match=saying):
        converted(tmp_path)
