"""Texts that tokenizers disagree on."""

import random

PARTS = [
    *"     abAZ1234,.!?/'\"`$(#_-+<\n\n\r\t",
    *("'ll", "'S", "  ", "hello", "Hello", "there", "HTTP", "camelCase", "2024", "1234567", "...", "\r\n"),
    *("é", "e\u0301", "Ångström", "İı", "Straße", "ΟΔΟΣ", "Привет", "مرحبا", "שָׁלוֹם", "नमस्ते", "สวัสดี", "Việt"),
    *("你好", "世界。", "，", "こんにちは", "カタカナ", "ｶﾞ", "한국어", "\u1112\u1161\u11ab"),
    *("Ａ１", "ﬁ", "½", "²", "٣", "™", "😀", "👩\u200d💻", "𠀀", "“", "…", "—", "▁"),
    *"\xa0\u3000\u2028\u200b\xad\x07\ufffd",
]


def awkward(count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(PARTS, k=draw.randrange(30))) for _ in range(count)]
