"""How likely a model finds a given text."""

from collections.abc import Iterator
from dataclasses import dataclass

from qcandle.generation.logprobs import TokenLogprob, token_logprob
from qcandle.runtime.context import Context
from qcandle.runtime.damage import check_results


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
