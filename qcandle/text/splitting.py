"""How each byte-level vocabulary cuts text into words before merging, by the name in `tokenizer.ggml.pre`."""

from typing import Any, NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False

    def pre_tokenizer(self) -> Any:
        from tokenizers import Regex, pre_tokenizers

        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _like_gpt4(number: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_WORD_START}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_WORD_START}{_UPPER}*{_LOWER}+{ending}|{_WORD_START}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_FAMILIES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting(_like_gpt4(_THREE_DIGITS), whole_words=True, adds_bos=True),
    "smaug-bpe dbrx chatglm-bpe": Splitting(_like_gpt4(_THREE_DIGITS)),
    "glm4 glm5": Splitting(_like_gpt4(_THREE_DIGITS), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open": Splitting(_like_gpt4(_DIGIT)),
    "qwen35": Splitting(_like_gpt4(_DIGIT, r"\p{L}\p{M}")),
    "tekken pixtral": Splitting(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2": Splitting(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
    "tiny_aya": Splitting((r"\d{1,3}(?=(?:\d{3})*\b)", *_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"))),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
    "deepseek-v3 hunyuan-dense": Splitting((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)),
    "seed-coder": Splitting((rf"{_CONTRACTION}|{_WORD_START}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",)),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}
