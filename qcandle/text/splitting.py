"""How each byte-level vocabulary cuts text into words before merging, by the name in `tokenizer.ggml.pre`."""

from typing import Any, NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False
    dropped: str = ""  # what is taken out of the text first

    def pre_tokenizer(self) -> Any:
        from tokenizers import Regex, pre_tokenizers

        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_NUMBER = r"\p{N}+"
_THOUSANDS = r"(?<!\p{N})\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"  # threes, counted from the right

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_WORD_START}\p{{L}}+"
_CASED_WORD = f"(?:{_WORD_START}{_UPPER}*{_LOWER}+|{_WORD_START}{_UPPER}+{_LOWER}*)"
_CASED_CONTRACTED = f"{_CASED_WORD}{_CONTRACTION}?"

_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_NEWLINES = r"[\r\n]*"
_BLANKS = r"\s+(?!\S)|\s+"  # but for the last before a word
_SPACES = rf"\s*[\r\n]+|{_BLANKS}"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_V3_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK_V3 = f"{_DEEPSEEK_V3_WORD}{_NEWLINES}|{_SPACES}"
# DeepSeek's first models list the letters that have a case, and leave these out.
_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f"
    "\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"(?<!\s)\s++\z",
    _ASIAN,
    _NUMBER,
)
_AFMOE_SCRIPTS = (
    "[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff"
    "\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf\u4e00-\ufaff\uff65-\uff9f]+"
)
_YOUTU_SCRIPTS = (
    f"[\uac00-\ud7a3\u3131-\u318e]+|[！…“”‘’—：；，\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_JAIS_SPACES = r"\s*[\r\n]+|" + "".join(rf"\s{{{1 << n}}}(?!\S)|" for n in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"


def _like_gpt4(number: str, word: str = _WORD, signs: str = _SIGNS + _NEWLINES, spaces: str = _SPACES) -> str:
    return f"{_CONTRACTION}|{word}|{number}|{signs}|{spaces}"


def _like_gpt4o(number: str, word: str = _CASED_CONTRACTED, signs: str = _SIGNS + r"[\r\n/]*") -> str:
    return f"{word}|{number}|{signs}|{_SPACES}"


_QWEN35 = _like_gpt4(_DIGIT, rf"{_WORD_START}[\p{{L}}\p{{M}}]+", rf" ?[^\s\p{{L}}\p{{M}}\p{{N}}]+{_NEWLINES}")
_TEKKEN = _like_gpt4o(_DIGIT, _CASED_WORD)
_KIMI_WORD = rf"\p{{Han}}+|{_WORD_START}[\p{{L}}\p{{M}}&&[^\p{{Han}}]]+{_CONTRACTION}?"
_EXAONE_WORDS = rf"{_WORD_START}\p{{L}}(?:\p{{M}}| ?\p{{L}})*"  # with single spaces between them


def _by(*patterns: str, **options: Any) -> Splitting:
    return Splitting(patterns, **options)


# Where several split alike, a conversion takes the first name.
_FAMILIES = {
    "default": _by(r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}"),
    "gpt-2 phi-2 mpt olmo jais granite-docling trillion exaone4 gigachat a.x-4.0 mellum": _by(_GPT2),
    "roberta-bpe modern-bert jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _by(_GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _by(_DIGIT, _GPT2),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": _by(
        _like_gpt4(_THREE_DIGITS), whole_words=True, adds_bos=True
    ),
    "smaug-bpe dbrx chatglm-bpe": _by(_like_gpt4(_THREE_DIGITS)),
    "glm4 glm5": _by(_like_gpt4(_THREE_DIGITS), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open kormo f2llmv2 domyn-edge": _by(_like_gpt4(_DIGIT)),
    "grok-2 bailingmoe bailingmoe2 llada-moe": _by(_like_gpt4(_DIGIT)),
    "qwen35": _by(_QWEN35),
    "tekken pixtral": _by(_TEKKEN, whole_words=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": _by(_like_gpt4o(_THREE_DIGITS)),
    "tiny_aya cohere2moe": _by(r"\d{1,3}(?=(?:\d{3})*+\b)", _like_gpt4o(_THREE_DIGITS)),
    "falcon": _by(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "deepseek-coder": _by(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _by(_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3),
    "seed-coder": _by(_like_gpt4(_DIGIT, signs=_SIGNS)),
    "deepseek-llm": _by(*_DEEPSEEK_LLM),
    "kimi-k2": _by(_like_gpt4o(_THREE_DIGITS, _KIMI_WORD, _SIGNS + _NEWLINES)),
    "inkling2 granite-embed-multi-97m": _by(_like_gpt4o(_THREE_DIGITS), whole_words=True),
    "tekken-num3": _by(_like_gpt4o(_THOUSANDS, _CASED_WORD), whole_words=True, adds_bos=True),
    "nemotron-3.5-embed": _by(_TEKKEN, whole_words=True, adds_bos=True, dropped="(?<=[<\\[])\u200c"),
    "superbpe": _by(_NUMBER, r"(?=(?:\d{3})++(?!\d))"),
    "bloom poro-chat gpt3-finnish": _by(_BLOOM),
    "viking": _by(_BLOOM, _DIGIT),
    "afmoe": _by(_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK_V3),
    "chameleon": _by(
        "<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}$+<=>^`|~]", _GPT2, adds_bos=True
    ),
    "exaone-moe": _by(_like_gpt4(_DIGIT, _EXAONE_WORDS, _SIGNS + r"[\r\n/]?")),
    "flint": _by(_THREE_DIGITS, _HAN_AND_KANA, rf"{_CASED_CONTRACTED}| ?[\p{{P}}\p{{S}}]+{_NEWLINES}|{_SPACES}"),
    "jais-2": _by(_like_gpt4(_THREE_DIGITS, spaces=_JAIS_SPACES)),
    "k2-horizon": _by(_like_gpt4(_THREE_DIGITS, rf"{_WORD_START}[\p{{L}}\p{{M}}\x{{200c}}\x{{200d}}]+")),
    "laguna": _by(r"\n+", _like_gpt4(_DIGIT)),
    "minicpm5": _by(_THREE_DIGITS, _like_gpt4(_NUMBER), whole_words=True),
    "spark2_5": _by(_THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_V3_WORD}|[\r\n]|{_BLANKS}", _DIGIT),
    "ufakzeka": _by(f"{_WORD}|{_DIGIT}|{_SIGNS}{_NEWLINES}|{_SPACES}"),
    "youtu": _by(_YOUTU_SCRIPTS, _like_gpt4o(_DIGIT), whole_words=True),
    "zonos3": _by(rf"{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]{{2,}}[\r\n/]*| +(?!\S)"),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}
