"""How each vocabulary cuts a text into words."""

import json
from pathlib import Path

import pytest

from qcandle.text.splitting import SPLITTINGS

TEXT = "It's camelCase 12345 $x!\n\n你好a"
WORDS = {
    "deepseek-v3": ["It", "'s", " camelCase", " ", "123", "45", " $", "x", "!\n\n", "你好", "a"],
    "hunyuan": ["It", "'s", " camelCase", " ", "1", "2", "3", "4", "5", " $", "x", "!\n\n", "你好a"],
    "minimax-m2": ["It's", " camel", "Case", " ", "123", "45", " $", "x", "!\n\n", "你好a"],
    "tiny_aya": ["It's", " camel", "Case", " ", "12", "345", " $", "x", "!\n\n", "你好a"],
    "kimi-k2": ["It's", " camelCase", " ", "123", "45", " $", "x", "!\n\n", "你好", "a"],
    "seed-coder": ["It", "'s", " camelCase", " ", "1", "2", "3", "4", "5", " $", "x", "!", "\n\n", "你好a"],
}


@pytest.mark.parametrize("name", WORDS)
def test_words(name):
    found = SPLITTINGS[name].pre_tokenizer().pre_tokenize_str(TEXT)
    assert [TEXT[start:end] for _, (start, end) in found] == WORDS[name]


def test_every_name_splits_and_begins_a_text_as_in_llama_cpp():
    stored = json.loads(Path(__file__).with_name("words.json").read_text())  # by make_words.py
    theirs = {name: lengths.split() for names, lengths in stored["bytes"].items() for name in names.split()}
    ours = {}
    for name, splitting in SPLITTINGS.items():
        words = splitting.pre_tokenizer().pre_tokenize_str(stored["text"])
        ours[name] = ["BOS"] * splitting.adds_bos + [str(len(word)) for word, _ in words]
    # llama.cpp joins a number's first digits to the text before them, where these models' own patterns cut.
    assert {name for name in SPLITTINGS if ours[name] != theirs[name]} == {"afmoe", "tiny_aya", "cohere2moe"}
