"""Remake words.json: where llama.cpp cuts a text under each of our names, and whether it adds BOS.

Needs llama-cpp-python: python tests/text/make_words.py
"""

import json
import tempfile
from pathlib import Path

import gguf
import llama_cpp
from gguf.vocab import bytes_to_unicode

from qcandle.text.splitting import SPLITTINGS

# Without what llama.cpp only approximates: a capital inside a word, marks, and spaces from outside ASCII.
TEXT = "It's a cat, I'LL say:  1234567 $x!\n\n/`a_b`|~ (élan)\t你好a。かな ㄅ한 สวย Привет\r\n 5=€€/\n      x \n  "


def llama_cpp_words(name, path):
    """Every stretch of the text is a token, and any two neighbours merge, so each word becomes one token."""
    letters = bytes_to_unicode()
    spelled = "".join(letters[byte] for byte in TEXT.encode())
    stretches = {spelled[start:end] for end in range(len(spelled) + 1) for start in range(end)}
    tokens = sorted(stretches | {*letters.values()})
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_merges([f"{token[:cut]} {token[cut:]}" for token in tokens for cut in range(1, len(token))])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
    vocabulary = llama_cpp.llama_model_get_vocab(model)
    ids = (llama_cpp.llama_token * len(spelled))()
    count = llama_cpp.llama_tokenize(vocabulary, TEXT.encode(), len(spelled), ids, len(ids), False, False)
    adds_bos = llama_cpp.llama_vocab_get_add_bos(vocabulary)
    llama_cpp.llama_model_free(model)
    return " ".join(["BOS"] * adds_bos + [str(len(tokens[token])) for token in ids[:count]])


if __name__ == "__main__":
    names_by_lengths = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in SPLITTINGS:
            names_by_lengths.setdefault(llama_cpp_words(name, Path(folder, "vocabulary.gguf")), []).append(name)
    lengths = {" ".join(names): lengths for lengths, names in names_by_lengths.items()}
    Path(__file__).with_name("words.json").write_text(json.dumps({"text": TEXT, "bytes": lengths}, indent=1) + "\n")
