"""One prompt on its way to an answer. It says what the model should read next, and takes the logits."""

from dataclasses import replace
from numbers import Integral
from time import perf_counter

from qcandle.errors import InputError
from qcandle.generation.answer import Answer
from qcandle.generation.choosing import Chooser
from qcandle.generation.constraints.matching import Constraint
from qcandle.generation.logprobs import token_logprob
from qcandle.generation.options import Logits, Options
from qcandle.generation.pacing import Pacing
from qcandle.generation.prompts import Prepared
from qcandle.generation.sampling import Sampling
from qcandle.generation.speculation import Speculation
from qcandle.generation.turns import forks
from qcandle.runtime.context import Context, Feed
from qcandle.runtime.damage import check_results
from qcandle.text.tokenizer import Tokenizer


class Request:
    """Making one checks every argument, and leaves the context as it is."""

    def __init__(
        self,
        context: Context,
        prompt: Prepared,
        constraint: Constraint | None,
        tokenizer: Tokenizer,
        defaults: Sampling,
        pacing: Pacing,
        options: Options,
    ) -> None:
        self.context = context
        self.is_context_given = options.get("context") is not None
        self._tokenizer = tokenizer
        self.constraint = constraint
        prompt = replace(prompt, ids=context._checked(prompt.ids, 0))
        self._alternatives = options.get("logprobs")
        if self._alternatives is not None and (not isinstance(self._alternatives, Integral) or self._alternatives < 0):
            raise InputError(f"logprobs must be a whole number of 0 or more, not {self._alternatives!r}")
        self.answer = Answer(tokenizer, prompt, context.max_length - len(prompt.ids), options)
        self._choose = Chooser(tokenizer, defaults, options, constraint, context._runner.vocabulary_size)
        self._speculation = None
        if options.get("speculate") is not False:
            self._speculation = Speculation(self._choose, pacing, has_drafter=context._drafter is not None)
        self._step_start: float | None = None  # if the step was free to guess
        self.unread: list[int] = []
        self._changes = 0  # of the context, as this request left it

    def begin(self, *, has_sequel: bool) -> None:
        """Keep what the context shares with the prompt. Its last token is always read, for the logits.

        If another prompt may follow in this context, checkpoints are made for it.
        """
        sequence = self.context._sequence
        with self.context._claim:
            self.unread = self.context._keep_prefix(self.answer.prompt[:-1]) + self.answer.prompt[-1:]
            self._changes = sequence.changes
            if has_sequel and sequence.forgets:
                sequence.plan(*forks(self.answer.prompt, self._tokenizer))

    def next_feed(self, most: int, *, may_guess: bool) -> Feed:
        """Up to `most` tokens of the prompt; after it, the newest token and any guesses at those that follow."""
        sequence = self.context._sequence
        if sequence.changes != self._changes:
            raise InputError("the context was changed while an answer was being made in it")
        self._changes += 1
        self._step_start = None
        is_drafted = may_guess and self._speculation is not None
        if self.unread:
            most = sequence.step_size(most)
            return Feed(
                self.context, self.unread[:most], outputs=1 if len(self.unread) <= most else 0, is_drafted=is_drafted
            )
        generated = self.answer.tokens
        guesses = []
        if self._speculation and may_guess:
            guesses = self._speculation.guess(self.context, generated, self.answer.limit - len(generated) - 1)
            self._step_start = perf_counter()
        return Feed(
            self.context,
            [generated[-1], *guesses],
            outputs=1 + len(guesses),
            guessed=len(guesses),
            is_drafted=is_drafted,
        )

    def take(self, feed: Feed, logits: Logits) -> str:
        """Once the feed is read: choose tokens for as long as the guesses were right, and return their text."""
        sequence = self.context._sequence
        del self.unread[: len(feed.ids)]
        pieces = []
        for row in logits:
            check_results(row)
            changeable = row if self._alternatives is None else row.copy()
            token = self._choose(changeable, sequence.tokens, self.answer.tokens, self.answer.urged)
            logprob = None if self._alternatives is None else token_logprob(row, token, self._alternatives)
            pieces.append(self.answer.add(token, logprob))
            if self.answer.finish_reason or not sequence.confirm(token):
                break
        if feed.guessed:
            self.context._catch_up()
        if self._speculation and self._step_start is not None and not self.answer.finish_reason:
            self._speculation.learn(feed.guessed, len(pieces) - 1, perf_counter() - self._step_start)
        return "".join(pieces)
