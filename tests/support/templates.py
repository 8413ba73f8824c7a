"""The real chat templates in llama.cpp's source, which the variable LLAMA_CPP_SOURCE names."""

import os
import re
from functools import cache
from pathlib import Path

import pytest

from qcandle.text.tokenizer import Tokenizer
from support import talker

_SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
_FOLDER = Path(_SOURCE or "", "models", "templates")
NAMES = sorted(path.stem for path in _FOLDER.glob("*.jinja")) if _SOURCE else []
_NOT_FOR_CHAT = {
    *("MiniMaxAI-MiniMax-Music3-tts", "Zyphra-ZONOS3-Mini-tts", "hexgrad-Kokoro-82M-tts", "n4ze3m-tiny-voca-tts"),
    *("google-translategemma-4b-it", "fireworks-ai-llama-3-firefunction-v2"),  # which want fields of their own
}
FOR_CHAT = [name for name in NAMES if name not in _NOT_FOR_CHAT]
needed = pytest.mark.skipif(not _SOURCE, reason="LLAMA_CPP_SOURCE does not name a copy of llama.cpp's source")

# The templates come without vocabularies. These shapes are control tokens in the real ones.
_CONTROL = re.compile(
    r"""<\|[\w:|/"]+\|?>|<\w+\|>|<｜[\w▁:]+｜>|\[/?[A-Z_]{4,}\]|</?seed:\w+>|<SPECIAL_\d+>|<\w+_of_\w+>|\[e~\[|｜DSML｜"""
)
_OTHER_TURN_ENDS = (
    *("<seed:eos>", "<|END_OF_TURN_TOKEN|>", "<|end_of_msg|>", "<end_of_sentence>", "<SPECIAL_12>"),
    *("<|role_end|>", "<｜hy_eos:opensource｜>", "<|content_model_end_sampling|>", "</assistant>", "<sep>"),
)
# What a vocabulary has and its template does not spell, by a sign of that template.
_UNWRITTEN = {
    "<|calls|>": "<|flush|>",
    "List of tools: ": "<|tool_call_start|><|tool_call_end|>",
    ":opensource": "<｜hy_eos:opensource｜>",
}


def source(name):
    if not _SOURCE:
        pytest.skip(needed.kwargs["reason"])
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def vocabulary(template):
    """A tokenizer's keys, for `talker.contents`: the 256 bytes, and the control tokens that this template writes."""
    spelled = template + "".join(tokens for sign, tokens in _UNWRITTEN.items() if sign in template)
    ends = ["</s>", *(text for text in _OTHER_TURN_ENDS if text in spelled)]
    controls = list(dict.fromkeys(["<s>", *ends, *_CONTROL.findall(spelled)]))
    keys = talker.byte_pair_keys()
    tokens = keys["tokenizer.ggml.tokens"][: talker.START] + controls
    return keys | {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * talker.START + [3] * len(controls),
        "tokenizer.ggml.eos_token_ids": [tokens.index(text) for text in ends],
        "tokenizer.chat_template": template,
    }


@cache
def tokenizer(name):
    return Tokenizer(vocabulary(source(name)))
