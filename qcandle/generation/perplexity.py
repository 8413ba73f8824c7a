"""Perplexity by llama.cpp's method, and how far one model's predictions are from another's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import InputError
from qcandle.generation.logprobs import log_softmax
from qcandle.progress import Progress
from qcandle.runtime.context import Context
from qcandle.runtime.runner import Result

Rows = NDArray[np.float32]
_POSITIONS_AT_ONCE = 64


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    uncertainty: float  # one standard error
    windows: int
    scored_tokens: int
    kl_divergence: float | None = None  # the mean, in nats, from the truth
    kl_median: float | None = None
    kl_99th_percentile: float | None = None
    top_token_agreement: float | None = None


def check_window(window: int, context_length: int) -> None:
    if window > context_length:
        raise InputError(f"a window has {window} tokens, but the context holds {context_length}; lower --window")


def cut_into_windows(ids: list[int], opening: list[int], window: int) -> list[list[int]]:
    """Each starts afresh, with `opening` over its first token."""
    if len(ids) < window:
        raise InputError(f"the text has {len(ids)} tokens, fewer than one window of {window}")
    return [opening + ids[start + len(opening) : start + window] for start in range(0, len(ids) - window + 1, window)]


def scored_rows(
    new_context: Callable[[], Context], windows: Sequence[list[int]], result: Result, progress: Progress
) -> Iterator[Rows]:
    """For the second half of each window, but its last token, a few positions at a time."""
    for index, tokens in enumerate(windows):
        progress("score", index, len(windows))
        first = len(tokens) // 2
        context = new_context()
        context.feed(tokens[:first])
        for start in range(first, len(tokens) - 1, _POSITIONS_AT_ONCE):
            read = tokens[start : min(start + _POSITIONS_AT_ONCE, len(tokens) - 1)]
            yield context.feed(read, all_logits=True) if result == "logits" else context._gather(read, result)
    progress("score", len(windows), len(windows))


def perplexity(
    logits: Iterable[Rows], windows: Sequence[list[int]], truths: Iterable[Rows] | None = None
) -> Perplexity:
    """The logits, and those of the truth, are as `scored_rows` gives them."""
    targets = [token for tokens in windows for token in tokens[len(tokens) // 2 + 1 :]]
    losses = list[float]()
    divergences = list[float]()
    agreements = list[bool]()
    for own, truth in zip(logits, repeat(None) if truths is None else truths, strict=False):
        predicted = log_softmax(own)
        losses += (-predicted[np.arange(len(own)), targets[len(losses) : len(losses) + len(own)]]).tolist()
        if truth is not None:
            if truth.shape != own.shape:
                raise InputError("the two models have vocabularies of different sizes")
            expected = log_softmax(truth)
            divergences += np.einsum("ij,ij->i", np.exp(expected), expected - predicted).tolist()
            agreements += (truth.argmax(axis=-1) == own.argmax(axis=-1)).tolist()
    value = float(np.exp(np.mean(losses)))
    uncertainty = value * float(np.std(losses)) / max(1, len(losses) - 1) ** 0.5
    comparison = (
        [np.mean(divergences), *np.percentile(divergences, (50, 99)), np.mean(agreements)] if divergences else []
    )
    return Perplexity(value, uncertainty, len(windows), len(losses), *map(float, comparison))
