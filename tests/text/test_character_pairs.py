"""Gemma 4's kind of vocabulary gives the ids of the tokenizer that it was converted from."""

import json

import pytest
import tokenizers
from support import texts
from tokenizers import models, normalizers, pre_tokenizers

from qcandle import Tokenizer
from qcandle.errors import FormatError
from qcandle.text.sentence_piece import BYTE_TOKENS
from qcandle.text.windows import WINDOW

CONTROLS = ["<bos>", "<turn|>"]


@pytest.fixture(scope="module")
def theirs():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, limit_alphabet=60, special_tokens=CONTROLS + BYTE_TOKENS, show_progress=False
    )
    tokenizer.train_from_iterator(texts.awkward(400, seed=1), trainer)
    described = json.loads(tokenizer.to_str())
    described["model"]["byte_fallback"] = True
    described |= {"pre_tokenizer": None, "added_tokens": described["added_tokens"][: len(CONTROLS)]}
    return tokenizers.Tokenizer.from_str(json.dumps(described))


def converted(theirs, **changes):
    tokens = [theirs.id_to_token(token) for token in range(theirs.get_vocab_size())]
    keys = {"model": "gemma4", "tokens": tokens, "bos_token_id": 0}
    keys["token_type"] = [3 if text in CONTROLS else 6 if text in BYTE_TOKENS else 1 for text in tokens]
    keys["merges"] = [" ".join(merge) for merge in json.loads(theirs.to_str())["model"]["merges"]]
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items()})


def test_the_ids_are_the_same_and_the_text_comes_back(theirs):
    ours = converted(theirs)
    long = " ".join(texts.awkward(1500))
    for text in (*texts.awkward(300), "a<turn|> <0x41>", long, long.replace("\n", ""), "x" + "𠀁" * (WINDOW + 5)):
        ids = ours.encode(text, add_special=False, parse_special=True)
        assert ids == theirs.encode(text).ids
        assert ours.decode(ids, special=True) == text.replace("▁", " ")


def test_gemma_4_always_begins_with_bos(theirs):
    assert converted(theirs, add_bos_token=False).encode("") == [0]
    assert converted(theirs, model="gpt2", pre="sarvam-moe").encode("") == []


def test_a_space_can_go_before_the_first_word(theirs):
    ours = converted(theirs, model="gpt2", pre="domyn-small", **{"metaspace.prepend_scheme": "first"})
    assert ours.encode("hello<turn|>hello", parse_special=True) == theirs.encode(" hello<turn|>hello").ids
    assert ours.decode(ours.encode("hello there")) == "hello there"
    with pytest.raises(FormatError, match="'always' is not supported"):
        converted(theirs, **{"metaspace.prepend_scheme": "always"})


def test_mmbert_marks_each_line_and_merges_within_words(theirs):
    by_word = tokenizers.Tokenizer.from_str(theirs.to_str())
    by_word.pre_tokenizer = pre_tokenizers.Metaspace()
    by_word.add_tokens(["\n"])
    ours = converted(theirs, model="gpt2", pre="mmbert")
    for text in texts.awkward(300):
        if "\n\n" not in text:
            assert ours.encode(text) == by_word.encode(text).ids
