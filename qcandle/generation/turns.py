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
    """Another conversation parts after the system prompt, and an edited question at the start of the last message.

    The next turn parts at the cue to answer, which a history without thoughts spells differently.
    """
    last_tokens = range(max(0, len(prompt) - _LONGEST_CUE), len(prompt) - 1)
    cue = max((at + 1 for at in last_tokens if prompt[at] in vocabulary.turn_ends), default=max(0, len(prompt) - NEAR))

    control_ids = set(vocabulary.controls.values())
    controls = [at for at, token in enumerate(prompt) if token in control_ids]
    message_ends = [at + 1 for before, at in pairwise([0, *controls]) if at - before > NEAR and at + 1 < cue]
    turn_ends = [end for end in message_ends if prompt[end - 1] in vocabulary.turn_ends]  # not every template has them
    system = (turn_ends or message_ends)[:1]
    second_system = message_ends[1:2]
    last_message = max(message_ends, default=0)
    question = [cue - _QUESTION] if cue - last_message > 2 * _QUESTION else []

    thoughts = _kept_thoughts(prompt, cue, [at + 1 for at in controls], vocabulary)
    return Forks([*system, cue], [*thoughts[:1], *question, last_message, *second_system])


def _kept_thoughts(prompt: list[int], cue: int, starts: list[int], vocabulary: Vocabulary) -> list[int]:
    """Earlier cues that open a thought as this one does. They are kept while tools are called, and then all dropped."""
    tags = set(vocabulary.added.values())
    opening = next((prompt[cue : at + 1] for at in range(cue, len(prompt)) if prompt[at] in tags), None)
    return [at for at in starts if opening and at < cue and prompt[at : at + len(opening)] == opening]
