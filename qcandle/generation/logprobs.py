"""Log-probabilities."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at its position, in descending order


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def token_logprob(logits: NDArray[np.float32], token: int, alternatives: int) -> TokenLogprob:
    logprobs = log_softmax(logits)
    count = min(alternatives, len(logits))
    best = np.argpartition(-logits, count - 1)[:count].tolist() if count > 1 else [int(logits.argmax())][:count]
    ordered = sorted(best, key=lambda other: (-logprobs[other], other))
    return TokenLogprob(token, float(logprobs[token]), {other: float(logprobs[other]) for other in ordered})
