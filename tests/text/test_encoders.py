"""WordPiece and Unigram vocabularies give the ids of the tokenizers that they were converted from."""

import base64
import contextlib
import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2
from support import texts
from tokenizers import models, normalizers, pre_tokenizers, processors

from qcandle import Tokenizer
from qcandle.errors import FormatError, InputError
from qcandle.text.length import check_length
from qcandle.text.windows import WINDOW

LINES = [line.replace("▁", "") for line in texts.awkward(400, seed=1)]  # GGUF could not tell "##▁a" from "a"
LONG = [
    " ".join(texts.awkward(1500)),
    "".join(random.Random(0).choices(["hello", "你好", "camel"], k=WINDOW)),
    *("x " + run * (WINDOW + 77) + " y" for run in ("  ", "\n ", "!?")),
]


def converted(theirs, **changes):
    """As llama.cpp's converter stores it."""
    described = json.loads(theirs.to_str())
    normalizer = described["normalizer"]
    tokens = [theirs.id_to_token(token) for token in range(theirs.get_vocab_size())]
    added = {entry["id"]: 3 if entry["special"] else 4 for entry in described["added_tokens"]}
    types = [added.get(token, 1) for token in range(len(tokens))]
    bos, eos = theirs.encode("").ids
    keys = {"token_type": types, "bos_token_id": bos, "eos_token_id": eos, "seperator_token_id": eos}
    keys |= {"add_bos_token": True, "add_eos_token": True}
    if described["model"]["type"] == "WordPiece":
        keys |= {"model": "bert", "unknown_token_id": tokens.index("[UNK]"), "add_sep_token": False}
        keys["tokens"] = [
            text if kind == 3 else text[2:] if text.startswith("##") else "▁" + text
            for text, kind in zip(tokens, types, strict=True)
        ]
        flags = ("lowercase", "strip_accents")
        keys |= {f"normalizer.{flag}": normalizer[flag] for flag in flags if normalizer[flag] is not None}
    else:
        keys |= {"model": "t5", "tokens": tokens, "unknown_token_id": described["model"]["unk_id"]}
        keys |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
        keys["scores"] = [score for _, score in described["model"]["vocab"]]
        keys["precompiled_charsmap"] = list(base64.b64decode(normalizer["precompiled_charsmap"]))
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items()})


def word_piece(**flags):
    theirs = tokenizers.Tokenizer(models.WordPiece())
    theirs.normalizer = normalizers.BertNormalizer(**flags)
    theirs.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    theirs.train_from_iterator(
        LINES, tokenizers.trainers.WordPieceTrainer(vocab_size=500, special_tokens=specials, show_progress=False)
    )
    theirs.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return theirs


@pytest.fixture(scope="module")
def trained():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=250, character_coverage=0.99, minloglevel=2
    )
    return sentencepiece_model_pb2.ModelProto.FromString(model.getvalue())


@pytest.fixture(scope="module")
def unigram(trained):
    theirs = tokenizers.Tokenizer(models.Unigram([(piece.piece, piece.score) for piece in trained.pieces], 0))
    theirs.normalizer = normalizers.Precompiled(trained.normalizer_spec.precompiled_charsmap)
    theirs.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    theirs.add_special_tokens(["<unk>", "<s>", "</s>"])
    theirs.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return theirs


def assert_alike(theirs, samples):
    ours = converted(theirs)
    assert [text[:200] for text in samples if ours.encode(text, parse_special=True) != theirs.encode(text).ids] == []
    ids, second = ours._pair(*(ours.encode(text, add_special=False) for text in ("Hello there", "It's 12")))
    pair = theirs.encode("Hello there", "It's 12")
    assert (ids, second) == (pair.ids, pair.type_ids.count(0))


@pytest.mark.parametrize(
    "flags",
    [{}, {"lowercase": False}, {"strip_accents": False}, {"lowercase": False, "strip_accents": True}],
    ids=str,
)
def test_word_piece(flags):
    assert_alike(word_piece(**flags), [*texts.awkward(300), "a" * 100, "a" * 101, "a[SEP]b ##a"])


def test_long_texts_in_word_pieces():
    assert_alike(word_piece(), LONG + ["a" * (2 * WINDOW - back) + " hello!" for back in range(95, 110)])


def test_a_word_that_was_added_to_word_pieces():
    theirs = word_piece()
    theirs.add_tokens(["covid-19"])
    assert_alike(theirs, ["a covid-19 test", "precovid-19"])
    ours = converted(theirs)
    assert ours.decode(ours.encode("Hello camelCase covid-19")) == "hello camelcase covid-19"


def test_an_older_file_names_its_cls_token():
    assert converted(word_piece(), bos_token_id=0, cls_token_id=2, add_eos_token=False).encode("") == [2, 3]


def test_unigram(unigram):
    assert_alike(unigram, [*texts.awkward(300), *LONG, "a</s>b <s> c"])
    ours = converted(unigram)
    assert ours.decode(ours.encode(" hello \n camelCase ")) == "hello camelCase"
    assert 2 not in ours.encode("</s>", add_special=False)


@pytest.mark.parametrize(("adds", "joins"), [(True, False), (False, False), (False, True)])
def test_unigram_treats_spaces_as_sentence_piece_does(trained, unigram, adds, joins):
    model = type(trained).FromString(trained.SerializeToString())
    model.normalizer_spec.add_dummy_prefix = adds
    model.normalizer_spec.remove_extra_whitespaces = joins
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    ours = converted(unigram, add_space_prefix=adds, remove_extra_whitespaces=joins)
    for text in ("hello   camel ", "hello\n\nthere", ""):
        assert ours.encode(text, add_special=False) == theirs.encode(text)


@given(seed=st.integers(0, 1000), cut=st.sampled_from([None, None, None, 3, 2000, -1]))
def test_a_damaged_table_of_characters_never_crashes(trained, unigram, seed, cut):
    charsmap = list(trained.normalizer_spec.precompiled_charsmap[:cut])
    draw = random.Random(seed)
    charsmap[draw.randrange(min(len(charsmap), 1 << draw.randrange(3, 19)))] = draw.randrange(256)
    with contextlib.suppress(FormatError):
        assert converted(unigram, precompiled_charsmap=charsmap).encode("".join(map(chr, range(1, 1000))))


def test_a_long_text_of_few_tokens_is_not_refused():
    ours = converted(word_piece())
    check_length(ours, 8, "hello" + " " * 200_000 + "a" * 200_000)
    with pytest.raises(InputError, match="more than"):
        check_length(ours, 512, "hello " * 50_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "google-bert/bert-base-cased",
    ],
)
def test_published_vocabularies(name):
    theirs = tokenizers.Tokenizer.from_pretrained(name)
    theirs.no_padding()
    theirs.no_truncation()
    assert_alike(theirs, texts.awkward(2000) + LONG)
