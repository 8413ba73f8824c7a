"""Filling in the middle: a model of code reads what stands before and after a gap, and then writes the gap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qcandle.errors import InputError
from qcandle.files.values import setting
from qcandle.generation.options import Logits
from qcandle.generation.sampling import Sampling
from qcandle.model import Model
from qcandle.text.tokenizer import Tokenizer
from qcandle.text.vocabulary import CODE_ENDS, PREFIX

# For files that have no key for a mark.
_NAMES = CODE_ENDS | {
    "fim_pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "▁<PRE>", "<|code_prefix|>"),
    "fim_suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "▁<SUF>", "<|code_suffix|>"),
    "fim_mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "▁<MID>", "<|code_middle|>"),
}
_MOST_CANDIDATES = 128
_LEAST_CHANCE = 0.2


class FillingPrompt(NamedTuple):
    ids: list[int]
    is_truncated: bool


def _last(ids: list[int], count: int) -> list[int]:
    return ids[max(0, len(ids) - count) :]


class Filling:
    def __init__(self, model: Model) -> None:
        self._tokenizer = model.tokenizer
        vocabulary = model.tokenizer._vocabulary
        self._marks: dict[str, list[int]] = {}  # one token, or none
        for mark, names in _NAMES.items():
            token = setting(model.metadata, f"{PREFIX}{mark}_token_id", int, -1)
            self._marks[mark] = [token] if 0 <= token < len(vocabulary.tokens) else vocabulary._found(*names)[:1]
        if not all(self._marks[mark] for mark in ("fim_pre", "fim_suf", "fim_mid")):
            raise InputError("this model cannot fill in before a suffix: it has no fill-in-the-middle tokens")

    def _encode(self, text: str, *, continues: bool = True) -> list[int]:
        return self._tokenizer._encode(text, self._tokenizer._added, continues=continues)

    def _repository(self, files: Sequence[tuple[str, str]]) -> list[int]:
        """The other files, each under its name if the model knows that form."""
        repository, separator = self._marks["fim_rep"], self._marks["fim_sep"]
        if not (files and separator):
            return self._encode("".join(f"{text}\n\n" for _, text in files))
        ids = repository + self._encode("project\n") if repository else []
        for name, text in [*files, ("current", "")]:
            ids += separator + self._encode(f"{name}\n{text}")
        return ids

    def prompt(
        self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = (), room: int | None = None
    ) -> FillingPrompt:
        """To fit in `room` tokens, the other files go first, and then what is far from the gap."""
        opening = self._tokenizer._opening
        others = self._repository(files)
        before = self._encode(prefix, continues=False)
        after = self._encode(suffix)
        length = len(others) + len(before) + len(after)
        free = length if room is None else max(0, room - len(opening) - len(("pre", "suf", "mid")))
        after = after[: max(free // 4, free - len(before))]
        before = _last(before, free - len(after))
        others = _last(others, free - len(before) - len(after))
        gap = self._marks["fim_pre"] + before + self._marks["fim_suf"] + after + self._marks["fim_mid"]
        return FillingPrompt(opening + others + gap, length > free)


class ConfidentFilling:
    """llama.cpp's `infill` sampler, as a logits processor: a suggestion ends where the model stops being sure."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling) -> None:
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._ends = tokenizer._vocabulary.turn_ends

    def _candidates(self, logits: Logits) -> dict[int, float]:
        """What top-k, top-p and min-p leave, with the likeliest first."""
        sampling = self._sampling
        count = min(sampling.top_k if sampling.top_k > 0 else _MOST_CANDIDATES, _MOST_CANDIDATES, len(logits))
        best = np.argpartition(logits, -count)[-count:]
        best = best[np.argsort(-logits[best])]
        weights = np.exp(logits[best] - logits[best[0]], dtype=np.float64)
        share_before = (weights.cumsum() - weights) / weights.sum()
        kept = (share_before <= sampling.top_p) & (weights >= sampling.min_p) & (weights > 0)
        return dict(zip(best[kept].tolist(), (weights[kept] / weights[kept].sum()).tolist(), strict=True))

    def _merged(self, chances: dict[int, float]) -> dict[int, float]:
        """Two tokens agree if one begins the other, so the likelier gets the chance of both."""
        pieces = {token: self._tokenizer._piece(token, special=True) for token in chances}
        merged: dict[int, float] = {}
        for token, chance in chances.items():
            own = pieces[token]
            agreeing = (other for other in merged if own.startswith(pieces[other]) or pieces[other].startswith(own))
            leader = next(agreeing, token)
            merged[leader] = merged.get(leader, 0) + chance
        return merged

    def _worthy(self, chances: dict[int, float]) -> dict[int, float]:
        endings = {token: chance for token, chance in chances.items() if token in self._ends}
        ending_chance = sum(endings.values())
        if 3 * len(chances) * ending_chance > 1 - ending_chance:
            return endings
        texts = self._merged({token: chance for token, chance in chances.items() if token not in endings})
        likely = {token: chance for token, chance in texts.items() if chance >= _LEAST_CHANCE}
        if not likely:
            return dict.fromkeys(self._ends, 1)
        least = (sum(likely.values()) + ending_chance) / (len(likely) + 1)
        return endings | {token: chance for token, chance in likely.items() if chance >= least}

    def __call__(self, _: list[int], logits: Logits) -> Logits:
        chances = self._worthy(self._candidates(logits))
        changed = np.full_like(logits, -np.inf)
        changed[list(chances)] = np.log(list(chances.values()))
        return changed
