"""What llama.cpp's clients mean by -1, and how a text prompt ends."""

import random

import numpy as np
from support import talker
from support.processes import run

import qcandle
from qcandle.generation.sampling import Sampler, Sampling
from qcandle.generation.selection import RANDOM_BITS, Selector

ENDLESS = {"logit_bias": {talker.END: -np.inf}}


def test_every_seed_has_its_own_text_and_minus_one_is_random(model):
    seeds = (2, -2, 3, -3, 1, -1, -1, -2)
    texts = [model.generate("x", seed=seed, max_tokens=30, temperature=9, **ENDLESS).text for seed in seeds]
    assert len(set(texts)) == 7
    assert texts[1] == texts[-1]


def test_a_seed_of_zero_or_more_is_pythons_stream():
    logits = np.zeros(40, np.float32)
    for seed in (0, 7, 2**70):
        sampler = Sampler(Sampling(seed=seed), 40)
        select = Selector(40, 0.95, 0.05, 0.8)
        stream = random.Random(seed)
        assert [sampler(logits) for _ in range(9)] == [
            select(logits, stream.getrandbits(RANDOM_BITS)) for _ in range(9)
        ]


def test_minus_one_tokens_is_no_limit(model, talker_path):
    done = model.generate([1, 2], max_tokens=-1, context=model.context(max_length=30), **ENDLESS)
    assert len(done.tokens) == 28
    command = ("run", talker_path, "-p", "x", "-c", 50, "--seed", 1)
    limitless = run(*command, "-n", -1)
    assert (limitless.returncode, limitless.stdout) == (0, run(*command).stdout)


def test_a_prompt_is_not_continued_after_an_eos_but_an_embedding_keeps_it(model, talker_path):
    closing = qcandle.load(talker_path, metadata={"tokenizer.ggml.add_eos_token": True})
    assert closing.generate("ab", max_tokens=1).prompt_tokens == [*b"ab"]
    assert closing.generate_many(["ab"], max_tokens=1)[0].prompt_tokens == [*b"ab"]
    np.testing.assert_array_equal(closing.embed("ab"), model.embed([[*b"ab", talker.END]])[0])


def test_a_token_that_the_file_suppresses_is_not_sampled(talker_path, model):
    (likeliest,) = model.generate("hello", temperature=0, max_tokens=1).tokens
    changed = qcandle.load(talker_path, metadata={"tokenizer.ggml.suppress_tokens": [likeliest]})
    assert likeliest not in changed.generate("hello", temperature=0, max_tokens=9).tokens
