"""What a model makes of given text: how likely it is, and its embedding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qcandle.generation.logprobs import TokenLogprob, token_logprob
from qcandle.runtime.context import Context
from qcandle.runtime.damage import check_results

POOLINGS = {1: "mean", 2: "cls", 3: "last"}  # by the value of `pooling_type`


@dataclass(frozen=True)
class Score:
    logprob: float
    is_greedy: bool  # each token was the likeliest at its position
    token_logprobs: list[float]
    tokens: list[int]


def read_logprobs(context: Context, ids: list[int], first: int, alternatives: int) -> Iterator[TokenLogprob]:
    """For the tokens from `first` on. Whatever the context shares with the tokens before them is not read again."""
    context._skim(context._keep_prefix(ids[: first - 1]))
    context._sequence.set_checkpoint()
    for start, logits in context._results(ids[first - 1 : -1], "logits"):
        check_results(logits)
        for row, token in zip(logits, ids[first + start :], strict=False):
            yield token_logprob(row, token, alternatives)


def score(context: Context, ids: list[int], first: int) -> Score:
    found = list(read_logprobs(context, ids, first, 1))
    logprobs = [entry.logprob for entry in found]
    return Score(float(sum(logprobs)), all(entry.token in entry.top for entry in found), logprobs, ids[first:])


def embed(context: Context, ids: list[int], pooling: str, normalize: bool) -> NDArray[np.float32]:
    total = np.zeros(context._runner.config.width)
    for _, states in context._results(ids[:1] if pooling == "cls" else ids, "embeddings"):
        check_results(states)
        total += states.sum(axis=0, dtype=np.float64) / len(ids)
    pooled = total if pooling == "mean" else states[-1]
    if normalize:
        pooled = pooled / (np.linalg.norm(pooled) or 1)
    return np.asarray(pooled, np.float32)
