"""A smaller model as the draft."""

import numpy as np
import pytest
from fastapi.testclient import TestClient
from support import talker, tiny
from support.devices import gpu_devices
from support.drafting import Clock, without_lookup
from support.processes import fails, run
from support.serving import serving

import qcandle
from qcandle import QcandleError
from qcandle.server.app import create_app
from qcandle.server.settings import Settings

ENDLESS = {"logit_bias": {talker.END: -np.inf}, "max_tokens": 60}
SCHEMA = {"type": "array", "items": {"enum": ["hello", "help", 12]}, "minItems": 9}
OPTIONS = {
    "greedy": {"temperature": 0, "logprobs": 2},
    "sampled": {"seed": 1, "temperature": 1.2, "repeat_penalty": 1.3, "presence_penalty": 0.5},
    "schema": {"seed": 2, "json_schema": SCHEMA, "logit_bias": None},
}


def written(path, variant="llama", noise=0.0, vocabulary=None, **keys):
    """With `noise`, it agrees with the plain one only at times."""
    metadata, tensors = talker.contents(variant, vocabulary)
    table = tensors["token_embd.weight"]
    table += np.random.default_rng(0).normal(0, noise * table.std(), table.shape).astype(np.float32)
    return tiny.write(path, metadata | keys, tensors, matrices="Q8_0")


def drafted(tmp_path, variant="llama", device="cpu", noise=0.1):
    draft = written(tmp_path / "draft", variant, noise)
    return qcandle.load(written(tmp_path / "model", variant), draft=draft, device=device)


@pytest.mark.parametrize("variant", ["llama", "qwen35", pytest.param("lfm2-window", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPTIONS)
def test_no_token_changes(tmp_path, monkeypatch, variant, name):
    model = drafted(tmp_path, variant, noise=0.01 if name == "sampled" else 0.1)
    options = ENDLESS | OPTIONS[name]
    expected = model.generate("hello", speculate=False, **options)
    clock = Clock(monkeypatch, model)
    context = model.context()
    assert model.generate("hello", context=context, **options) == expected
    right = len(expected.tokens) - 1 - clock.steps.total()
    assert 3 < right < sum(guesses * count for guesses, count in clock.steps.items())
    assert context.tokens == (expected.prompt_tokens + expected.tokens)[: len(context)]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "qwen35"])
@pytest.mark.parametrize("device", ["numba", *gpu_devices()])
def test_on_other_devices(tmp_path, monkeypatch, variant, device):
    model = drafted(tmp_path, variant, device)
    options = ENDLESS | {"temperature": 0, "max_tokens": 24}
    expected = model.generate("hello", speculate=False, **options)
    clock = Clock(monkeypatch, model)
    assert model.generate("hello", **options) == expected
    assert clock.steps.total() < 23


@pytest.mark.parametrize("variant", ["llama", "qwen35"])
def test_an_equal_draft_foresees_every_sample_through_edits_and_copies(tmp_path, monkeypatch, variant):
    model = drafted(tmp_path, variant, noise=0)
    clock = Clock(monkeypatch, model)
    without_lookup(monkeypatch)
    context = model.context()
    for prompt in ([1, 2, 3] * 180, [1, 2, 3] * 20 + [9], [7, 7]):
        clock.steps.clear()
        done = model.generate(prompt, context=context, **ENDLESS, **OPTIONS["sampled"])
        assert sum((1 + guesses) * count for guesses, count in clock.steps.items()) == len(done.tokens) - 1
        assert clock.steps.total() < 25
        context = context.copy()


def test_in_a_batch_the_last_answer_guesses(tmp_path, monkeypatch):
    model = drafted(tmp_path)
    prompts = ["hello", [5] * 690, [6] * 685]
    expected = [model.generate(prompt, seed=3, speculate=False, **ENDLESS) for prompt in prompts]
    clock = Clock(monkeypatch, model)
    assert model.generate_many(prompts, seed=3, **ENDLESS) == expected
    assert max(clock.steps) > 0


def test_the_callers_functions_see_only_real_tokens(tmp_path, monkeypatch):
    model = drafted(tmp_path)
    clock = Clock(monkeypatch, model)
    lengths = []
    model.generate([1], logits_processor=lambda ids, logits: lengths.append(len(ids)) or logits, seed=0, **ENDLESS)
    assert (lengths, max(clock.steps) > 0) == (list(range(1, 61)), True)


def padded(count):
    keys = talker.byte_pair_keys()
    keys["tokenizer.ggml.tokens"] += [f"[PAD{index}]" for index in range(count)]
    keys["tokenizer.ggml.token_type"] += [5] * count
    return keys


@pytest.mark.parametrize(("own", "drafts"), [(0, 9), (9, 0)])
def test_a_draft_may_have_other_padding_and_a_shorter_context(tmp_path, monkeypatch, own, drafts):
    draft = written(tmp_path / "draft", vocabulary=padded(drafts), **{"llama.context_length": 40})
    model = qcandle.load(written(tmp_path / "model", vocabulary=padded(own)), draft=draft)
    clock = Clock(monkeypatch, model)
    prompt = [1, 262 + own]
    assert model.generate(prompt, seed=0, **ENDLESS) == model.generate(prompt, seed=0, speculate=False, **ENDLESS)
    assert max(clock.steps) > 0


def test_a_damaged_draft_spoils_nothing(tmp_path, talker_path, model):
    metadata, tensors = talker.contents()
    tensors["output_norm.weight"][:] = np.nan
    with_draft = qcandle.load(talker_path, draft=tiny.write(tmp_path / "m", metadata, tensors, matrices="Q8_0"))
    assert with_draft.generate("x", seed=0, **ENDLESS) == model.generate("x", seed=0, **ENDLESS)


def test_bad_drafts_are_refused(tmp_path, talker_path):
    for draft, words in (
        (written(tmp_path / "a", vocabulary=talker.sentence_piece_keys()), "model's vocabulary, but token 0 is"),
        (written(tmp_path / "b", **{"llama.block_count": 3}), "the draft cannot be used: .* no tensor 'blk.2"),
        (tmp_path / "absent.gguf", "absent.gguf"),
        (True, "draft is a path or a hub name"),
    ):
        with pytest.raises(QcandleError, match=words):
            qcandle.load(talker_path, draft=draft)


@pytest.mark.slow
def test_every_command_that_generates_takes_a_draft(tmp_path, talker_path):
    good = written(tmp_path / "good", noise=0.1)
    other = written(tmp_path / "other", vocabulary=talker.sentence_piece_keys())
    (tmp_path / "in").write_text('{"prompt": "hi"}\n')
    commands = {"run": ["-p", "hi"], "chat": [], "serve": ["--port", 0], "batch": [tmp_path / "in", tmp_path / "out"]}
    for command, flags in commands.items():
        fails(command, talker_path, *flags, "--draft", other, saying="vocabulary")
    flags = "run", talker_path, "-p", "hi", "-n", 40, "--seed", 1
    assert run(*flags, "--draft", good).stdout == run(*flags, "--no-speculate").stdout
    body = {"prompt": "hi", "max_tokens": 40, "seed": 1}
    expected = qcandle.load(talker_path).generate("hi", max_tokens=40, seed=1, temperature=0).text
    with serving(talker_path, "--draft", good) as server:
        for _ in range(2):
            assert server.ask("/v1/completions", body | {"temperature": 0})[1]["choices"][0]["text"] == expected


@pytest.mark.parametrize("speculate", [True, False])
def test_a_server_guesses_only_if_it_may(speculate, talker_path, monkeypatch):
    model = qcandle.load(talker_path, draft=talker_path)
    app = create_app({"talker": model}, Settings(context_length=256, parallel=1, speculate=speculate))
    clock = Clock(monkeypatch, model)
    with TestClient(app) as client:
        body = {"prompt": "hi", "max_tokens": 30, "logit_bias": {str(talker.END): -100}}
        assert client.post("/v1/completions", json=body).status_code == 200
    assert any(clock.steps) == speculate
