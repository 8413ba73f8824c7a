"""How each vocabulary cuts a text into words."""

import pytest

from qcandle.text.splitting import SPLITTINGS

TEXT = "It's camelCase 12345 $x!\n\n你好a"
WORDS = {
    "deepseek-v3": ["It", "'s", " camelCase", " ", "123", "45", " $", "x", "!\n\n", "你好", "a"],
    "hunyuan": ["It", "'s", " camelCase", " ", "1", "2", "3", "4", "5", " $", "x", "!\n\n", "你好a"],
    "minimax-m2": ["It's", " camel", "Case", " ", "123", "45", " $", "x", "!\n\n", "你好a"],
    "tiny_aya": ["It's", " camel", "Case", " ", "12", "345", " $", "x", "!\n\n", "你好a"],
    "seed-coder": ["It", "'s", " camelCase", " ", "1", "2", "3", "4", "5", " $", "x", "!", "\n\n", "你好a"],
}


@pytest.mark.parametrize("name", WORDS)
def test_words(name):
    found = SPLITTINGS[name].pre_tokenizer().pre_tokenize_str(TEXT)
    assert [TEXT[start:end] for _, (start, end) in found] == WORDS[name]
