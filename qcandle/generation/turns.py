"""Guessing where the next prompt will part from this one. Only the ids are known, so control tokens mark the turns."""

from itertools import pairwise
from typing import NamedTuple

from qcandle.errors import QcandleError
from qcandle.runtime.sequence import NEAR
from qcandle.text.tokenizer import Tokenizer
from qcandle.text.vocabulary import Vocabulary

_LONGEST_CUE = 64  # tokens that a template adds after the last message, for the model to answer
_QUESTION = 256  # tokens at the end of a long message, which may be a question about the rest


class Forks(NamedTuple):
    """Lengths of prefixes of a prompt, the likeliest to be wanted first."""

    likely: list[int]
    possible: list[int]


def forks(prompt: list[int], tokenizer: Tokenizer) -> Forks:
    """Another conversation parts after the system prompt, and an edited question at the start of the last message.

    The next turn parts at the cue to answer, which a history without thoughts spells differently.
    """
    vocabulary = tokenizer._vocabulary
    end_ids = vocabulary.turn_ends if _ends_every_turn(tokenizer) else ()
    last_tokens = range(max(0, len(prompt) - _LONGEST_CUE), len(prompt) - 1)
    cue = max((at + 1 for at in last_tokens if prompt[at] in end_ids), default=max(0, len(prompt) - NEAR))

    control_ids = set(vocabulary.controls.values())
    controls = [at for at, token in enumerate(prompt) if token in control_ids]
    message_ends = [at + 1 for before, at in pairwise([0, *controls]) if at - before > NEAR and at + 1 < cue]
    turn_ends = [end for end in message_ends if prompt[end - 1] in end_ids]
    system = (turn_ends or message_ends)[:1]
    other_system = message_ends[1:2]
    if vocabulary.has_channels and other_system:  # gpt-oss's first message is the template's own, and short
        system, other_system = other_system, system
    last_message = max(message_ends, default=0)
    question = [cue - _QUESTION] if cue - last_message > 2 * _QUESTION else []

    thoughts = _kept_thoughts(prompt, cue, [at + 1 for at in controls], vocabulary)
    return Forks([*system, cue], [*thoughts[:1], last_message, *question, *other_system])


def _ends_every_turn(tokenizer: Tokenizer) -> bool:
    """Some templates put an end token only after answers, so that the first is far beyond the system prompt."""
    try:
        ids = tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    except QcandleError:  # there is no template, or it wants more
        return True
    return not tokenizer._vocabulary.turn_ends.isdisjoint(ids[1:])  # a BOS may be the same token


def _kept_thoughts(prompt: list[int], cue: int, starts: list[int], vocabulary: Vocabulary) -> list[int]:
    """Earlier cues that open a thought as this one does. They are kept while tools are called, and then all dropped."""
    tags = set(vocabulary.added.values())
    opening = next((prompt[cue : at + 1] for at in range(cue, len(prompt)) if prompt[at] in tags), None)
    return [at for at in starts if opening and at < cue and prompt[at : at + len(opening)] == opening]
