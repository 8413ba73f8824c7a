"""A sample of what the model writes, as it learns."""

from collections.abc import Callable

from qcandle.cli import options
from qcandle.cli.train.flags import Watching
from qcandle.errors import InputError
from qcandle.training.trainer import Trainer

_TOKENS = 64


def sampler(trainer: Trainer, watching: Watching, *, is_plain_text: bool, raw: bool) -> Callable[[int], str] | None:
    """A prompt gets the likeliest answer. Without one, the model writes freely, as in llm.c, from the seed given."""
    max_tokens = _TOKENS if watching.sample_tokens is None else watching.sample_tokens
    if not max_tokens:
        return None
    if watching.sample is not None:
        prompt = options.as_prompt(trainer, watching.sample, None, raw or is_plain_text)
        temperature = 0.0
    elif is_plain_text:
        prompt = [trainer.tokenizer._anchor()]
        temperature = 1.0
    elif watching.sample_tokens:
        raise InputError("--sample-tokens needs a prompt from --sample, unless the data is plain text")
    else:
        return None

    def sample(seed: int, max_tokens: int = max_tokens) -> str:
        with trainer._snapshot() as model:
            return model.generate(prompt, max_tokens=max_tokens, temperature=temperature, seed=seed).text

    if watching.sample is not None:
        sample(seed=0, max_tokens=0)  # a prompt that cannot be answered should not end a run half way
    return sample
