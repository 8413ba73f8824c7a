"""Perplexity by llama.cpp's method, and how far one model's predictions are from another's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qcandle.errors import InputError
from qcandle.generation.logprobs import log_softmax
from qcandle.progress import Progress
from qcandle.runtime.context import Context

_POSITIONS_AT_ONCE = 64


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    uncertainty: float  # one standard error
    windows: int
    scored_tokens: int
    other_perplexity: float | None = None
    kl_divergence: float | None = None  # mean, in nats, with the other model as the truth
    top_token_agreement: float | None = None


def perplexity(
    new_contexts: list[Callable[[], Context]], ids: list[int], opening: list[int], window: int, progress: Progress
) -> Perplexity:
    """Cut `ids` into windows, start each afresh with `opening` over its first token, and score its second half.

    `new_contexts` is for the model, and perhaps for another to compare it with.
    """
    windows = len(ids) // window
    first = window // 2
    if not windows:
        raise InputError(f"the text has {len(ids)} tokens, fewer than one window of {window}")
    losses: list[list[float]] = [[] for _ in new_contexts]
    divergences = list[float]()
    agreements = list[bool]()
    for index in range(windows):
        progress("score", index, windows)
        tokens = opening + ids[index * window + len(opening) : (index + 1) * window]
        contexts = [new() for new in new_contexts]
        for context in contexts:
            context.feed(tokens[:first])
        for start in range(first, window - 1, _POSITIONS_AT_ONCE):
            *read, last = tokens[start : start + _POSITIONS_AT_ONCE + 1]
            predictions = [log_softmax(context.feed(read, all_logits=True)) for context in contexts]
            for loss, predicted in zip(losses, predictions, strict=True):
                loss += (-predicted[np.arange(len(read)), [*read[1:], last]]).tolist()
            for other in predictions[1:]:
                if other.shape != predictions[0].shape:
                    raise InputError("the two models have vocabularies of different sizes")
                divergences += (np.exp(other) * (other - predictions[0])).sum(axis=-1).tolist()
                agreements += (other.argmax(axis=-1) == predictions[0].argmax(axis=-1)).tolist()
    progress("score", windows, windows)
    ours, *others = (float(np.exp(np.mean(loss))) for loss in losses)
    comparison = (others[0], float(np.mean(divergences)), float(np.mean(agreements))) if others else ()
    uncertainty = ours * float(np.std(losses[0])) / max(1, len(losses[0]) - 1) ** 0.5
    return Perplexity(ours, uncertainty, windows, len(losses[0]), *comparison)
