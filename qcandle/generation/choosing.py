"""From a model's logits to a token: the caller's changes, any constraint, then the sampler."""

from collections.abc import Callable, Mapping
from numbers import Real

import numpy as np

from qcandle.errors import InputError
from qcandle.generation.constraints.matching import Constraint
from qcandle.generation.options import Logits, Options
from qcandle.generation.sampling import Sampler, Sampling
from qcandle.text.tokenizer import Tokenizer, checked_ids


class Chooser:
    def __init__(
        self,
        tokenizer: Tokenizer,
        defaults: Sampling,
        options: Options,
        constraint: Constraint | None,
        vocabulary_size: int,
    ) -> None:
        self._sampler = Sampler(defaults.changed(options), vocabulary_size)
        self._own_sampler = options.get("sampler")
        self._processor = options.get("logits_processor")
        bias = options.get("logit_bias") or {}
        if not isinstance(bias, Mapping) or not all(isinstance(b, Real) and b < np.inf for b in bias.values()):
            raise InputError("logit_bias maps token ids to numbers, or to -inf to ban a token")
        bias = {token: -np.inf for token in tokenizer._vocabulary.suppressed if token < vocabulary_size} | dict(bias)
        self._biased = np.array(checked_ids(bias, vocabulary_size), np.int64)
        self._biases = np.array(list(bias.values()), np.float64)
        self._constraint = constraint

    def __call__(self, logits: Logits, text: list[int], generated: list[int], urged: int | None = None) -> int:
        """`logits` are changed. `text` is all the tokens so far. An `urged` token is chosen unless it is forbidden."""
        if len(self._biased):
            logits[self._biased] += self._biases
        self._sampler.penalize(logits, text, generated)
        if self._processor:
            processed = np.array(self._processor(text[:], logits), np.float32)
            if processed.shape != logits.shape:
                raise InputError(f"a logits processor must return logits of shape {logits.shape}")
            logits = processed
        if self._constraint:
            self._constraint.mask(logits)
        if urged is not None and logits[urged] > -np.inf:
            token = urged
        elif self._own_sampler:
            (token,) = checked_ids([self._own_sampler(logits)], len(logits))
        else:
            token = self._sampler(logits)
        if self._constraint:
            self._constraint.advance(token)
        return token

    def predictor(self, text: list[int], generated: list[int]) -> Callable[[Logits], int]:
        """Foresees the next choices from a drafter's logits, one call each, and leaves no trace.

        It has the same random numbers, so like logits give the same token. The caller's functions may keep count, so
        they are not asked. A constraint is known only for the first token.
        """
        sampler = self._sampler.twin()
        guesses: list[int] = []

        def predict(logits: Logits) -> int:
            if len(self._biased):
                logits[self._biased] += self._biases
            sampler.penalize(logits, text + guesses, generated + guesses)
            if self._constraint and not guesses:
                self._constraint.mask(logits)
            guesses.append(sampler(logits))
            return guesses[-1]

        return predict
