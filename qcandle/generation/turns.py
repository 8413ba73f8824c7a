"""Guessing where the next prompt will part from this one. Only the ids are known, so control tokens mark the turns."""

from itertools import pairwise
from typing import NamedTuple

from qcandle.runtime.sequence import NEAR
from qcandle.text.vocabulary import Vocabulary

_LONGEST_CUE = 64  # tokens that a template adds after the last message, for the model to answer
_QUESTION = 256  # tokens at the end of a long message, which may be a question about the rest


class Forks(NamedTuple):
    """Lengths of prefixes of a prompt, the likeliest to be wanted first."""

    likely: list[int]
    possible: list[int]


def forks(prompt: list[int], vocabulary: Vocabulary) -> Forks:
    """The next turn, and another answer to this one, part after the last message: the history spells the cue to answer
    differently, if it drops the thought. Another conversation parts after the first message, and an edited question
    before the last.
    """
    last_tokens = range(max(0, len(prompt) - _LONGEST_CUE), len(prompt) - 1)
    cue = max((at + 1 for at in last_tokens if prompt[at] in vocabulary.turn_ends), default=len(prompt) - NEAR)
    control_ids = set(vocabulary.controls.values())
    controls = [at for at, token in enumerate(prompt) if token in control_ids]
    message_ends = [at + 1 for before, at in pairwise([0, *controls]) if at - before > NEAR and at + 1 < cue]
    last_start = max(message_ends, default=0)
    question = [cue - _QUESTION] if cue - last_start > 2 * _QUESTION else []
    turn_ends = [end for end in message_ends if prompt[end - 1] in vocabulary.turn_ends]  # not every template has them
    return Forks([*(turn_ends or message_ends)[:1], max(0, cue)], [*question, last_start, *message_ends[1:2]])
