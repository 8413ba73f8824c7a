"""A text longer than a window has the ids that the libraries give for all of it at once."""

import io
import random
import sys
import unicodedata

import pytest
import sentencepiece
import tokenizers
from support import talker
from support.processes import run_python

from qcandle import Tokenizer
from qcandle.text.splitting import SPLITTINGS
from qcandle.text.windows import WINDOW

PARTS = [*"ab A1 23,.!/'\n\r\t", "'ll", "  ", "hello", "He", "你好", "é", "e\u0301", "नमस्ते", "😀"]
MIXED = "".join(random.Random(0).choices(PARTS, k=6 * WINDOW))
ONE_WORD = "".join(random.Random(0).choices(["a", "b", "hello", "你好"], k=2 * WINDOW))
TEXTS = [MIXED, ONE_WORD, *("x " + run * (WINDOW + 77) + " y" for run in ("aa", "  ", "\n ", "12", "😀😀"))]
LINES = [text[start : start + 50] for text in TEXTS for start in range(0, 5000, 50)]


def keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


NAMES = {splitting.patterns: name for name, splitting in reversed(SPLITTINGS.items())}.values()  # one of each kind
QUICK = ("default", "smollm", "llama-bpe", "qwen35", "gpt-4o", "deepseek-llm", "deepseek-v3", "kimi-k2", "tiny_aya")
# These cut a run of digits or spaces by its whole length, which a window cannot know if the run is longer.
BY_LENGTH = {"tiny_aya": "12", "tekken-num3": "12", "superbpe": "12", "afmoe": "12", "jais-2": "  "}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_byte_pairs(name, tmp_path):
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=SPLITTINGS[name].whole_words))
    theirs.pre_tokenizer = SPLITTINGS[name].pre_tokenizer()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    theirs.train_from_iterator(
        LINES, tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    )
    theirs.model.save(str(tmp_path))
    merges = (tmp_path / "merges.txt").read_text(encoding="utf-8").splitlines()[1:]
    tokens = [theirs.id_to_token(token) for token in range(theirs.get_vocab_size())]
    ours = Tokenizer(keys(model="gpt2", pre=name, tokens=tokens, merges=merges))
    samples = [text for text in TEXTS if name not in BY_LENGTH or BY_LENGTH[name] * WINDOW not in text]
    samples.append(MIXED[: WINDOW - 32] + " " + "12" * 30)
    assert [ours.encode(text) == theirs.encode(text).ids for text in samples] == [True] * len(samples)


def test_sentence_piece():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line.replace("😀", "") for line in LINES),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = list(range(len(theirs)))
    ours = Tokenizer(keys(model="llama", tokens=theirs.id_to_piece(ids), scores=[theirs.get_score(t) for t in ids]))
    assert [ours.encode(text, add_special=False) == theirs.encode(text) for text in TEXTS] == [True] * len(TEXTS)


@pytest.mark.parametrize("offset", range(-8, 2))
def test_a_special_token_or_an_accent_at_the_edge_of_a_window(offset):
    tokenizer = Tokenizer(talker.byte_pair_keys() | keys(**{"normalizer.nfc": True}))
    start = "x" * (WINDOW + offset)
    assert tokenizer.encode(start + "<think>x") == [*start.encode(), talker.THINK, *b"x"]
    text = start + unicodedata.normalize("NFD", "ệ한ệ")
    assert tokenizer.encode(text) == [*(start + "ệ한ệ").encode()]


def test_the_longest_of_many_special_tokens_wins():
    added = [f"<{number}" for number in range(200)] + ["\n" * count for count in range(1, 50)]
    plain = talker.byte_pair_keys()
    tokens = plain["tokenizer.ggml.tokens"] + added
    tokenizer = Tokenizer(plain | keys(tokens=tokens, token_type=plain["tokenizer.ggml.token_type"] + [4] * len(added)))
    found = [tokens[token] for token in tokenizer.encode("<1999<20<" + "\n" * 60)]
    assert found == ["<199", "9", "<20", "<", "\n" * 49, "\n" * 11]


MEASURE = """
import sys
from pathlib import Path
from qcandle import Tokenizer
from support import talker

def peak():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

tokenizer = Tokenizer(getattr(talker, sys.argv[1])())
tokenizer.encode("hello")
text = "hello hell " * 150_000
before = peak()
tokenizer.encode(text)
print((peak() - before) / len(text))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("vocabulary", ["byte_pair_keys", "sentence_piece_keys"])
def test_memory_is_a_few_times_the_text(project, vocabulary):
    assert float(run_python("-c", MEASURE, vocabulary, cwd=project / "tests").stdout) < 15


@pytest.mark.slow
@pytest.mark.parametrize(("name", "character"), [("llama-bpe", " "), ("gpt-4o", "A")])
def test_ten_megabytes_of_one_character(name, character):
    ids = Tokenizer(talker.byte_pair_keys() | keys(pre=name)).encode(character * 10**7, add_special=False)
    assert (len(ids), set(ids)) == (10**7, {ord(character)})
