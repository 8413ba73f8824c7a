"""`Trainer` on the `numba` device, where differences are exact enough to check every gradient."""

import gguf
import numpy as np
import pytest
from support import encoders, references, talker, tiny, variants

import qcandle

EXAMPLES = [[5, 9, 1, 44, 9, 17, 60], [3, 3, 20]]


@pytest.fixture
def written(tmp_path):
    return lambda name: tiny.write(tmp_path / f"{name}.gguf", *tiny.contents(name))


def trainer_of(path, **settings):
    return qcandle.Trainer(path, **{"rank": 3, "device": "numba", **settings})


def stirred(trainer):
    """A new adapter's `b` is zero, which would hide most mistakes."""
    random = np.random.default_rng(1)
    trainer.parameters = {name: a + random.normal(0, 0.05, a.shape) for name, a in trainer.parameters.items()}
    return trainer


def loss_of_model(path, **loading):
    model = qcandle.load(path, device="numba", **loading)
    surprises = []
    for ids in EXAMPLES:
        scores = references.log_softmax(model.context().feed(ids[:-1], all_logits=True))
        surprises += list(-scores[np.arange(len(scores)), ids[1:]])
    return np.mean(surprises)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {"rank": None}),
        ("phi3", {"alpha": 7}),
        ("llama", {"alpha": 0.7, "targets": ["token_embd", "output", "blk.1.attn_k"]}),
        pytest.param("llama-epsilon-gains", {"rank": None}, marks=pytest.mark.slow),
        pytest.param("deepseek2", {}, marks=pytest.mark.slow),
    ],
)
def test_gradients_and_the_saved_file(written, tmp_path, name, settings):
    path = written(name)
    trainer = trainer_of(path, **settings)
    assert trainer.loss(EXAMPLES) == pytest.approx(loss_of_model(path), rel=1e-6)

    loss, gradients = stirred(trainer).gradients(EXAMPLES)
    assert (loss, gradients.keys()) == (trainer.loss(EXAMPLES), trainer.parameters.keys())
    largest = max(map(np.linalg.norm, gradients.values()))
    for key, gradient in gradients.items():
        step = 1e-6 * np.random.default_rng(0).choice([-1, 1], gradient.shape)
        trainer.parameters[key] += step
        up = trainer.loss(EXAMPLES)
        trainer.parameters[key][...] -= 2 * step
        down = trainer.loss(EXAMPLES)
        trainer.parameters[key] = trainer.parameters[key] + step
        size = max(np.linalg.norm(gradient), largest / 100)
        assert abs((up - down) / 2 - (gradient * step).sum()) / (1e-6 * size) < 1e-6, key

    saved = tmp_path / "saved.gguf"
    trainer.save(saved)
    is_whole = "rank" in settings
    assert loss == pytest.approx(loss_of_model(saved) if is_whole else loss_of_model(path, adapters={saved: 1}), 1e-6)


def test_an_adapter_is_llama_cpps(written, tmp_path):
    trainer = stirred(trainer_of(written("llama"), alpha=5, targets=["blk.1.ffn_up"]))
    trainer.save(tmp_path / "adapter.gguf")
    reader = gguf.GGUFReader(tmp_path / "adapter.gguf")
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF")}
    assert keys == {
        "general.architecture": "llama",
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 5,
    }
    assert reader.fields["adapter.lora.alpha"].types == [gguf.GGUFValueType.FLOAT32]
    stored = {tensor.name: tensor.data for tensor in reader.tensors}
    assert {name: array.shape for name, array in stored.items()} == {
        "blk.1.ffn_up.weight.lora_a": (3, tiny.WIDTH),
        "blk.1.ffn_up.weight.lora_b": (variants.HIDDEN, 3),
    }
    np.testing.assert_equal(stored, {name: array.astype("f4") for name, array in trainer.parameters.items()})


def kinds(trainer):
    return {name.removesuffix(".lora_a").removesuffix(".lora_b").split(".")[-2] for name in trainer.parameters}


def test_experts_routers_and_heads_stay_frozen(written):
    attention = {"attn_q", "attn_k", "attn_v", "attn_output"}
    assert kinds(trainer_of(written("qwen2moe"))) == attention | {"ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"}
    assert not kinds(trainer_of(written("deepseek2"))) & {"attn_k_b", "attn_v_b", "ffn_gate_inp"}
    with pytest.warns(UserWarning, match="ffn_down_exps, ffn_gate_exps, ffn_up_exps have no gradient"):
        assert "ffn_gate_inp" in kinds(trainer_of(written("mixtral"), rank=None))


@pytest.mark.parametrize("limit", [0.01, None])
def test_the_first_step_is_adamws(written, limit):
    """Its update is `g / (|g| + epsilon)`, in which the scale of g shows only where g is tiny."""
    trainer = trainer_of(written("gpt2"), rank=None, learning_rate=0.1, weight_decay=0.5, max_gradient_norm=limit)
    before = {name: array.copy() for name, array in trainer.parameters.items()}
    loss, gradients = trainer.gradients(EXAMPLES)
    norm = np.linalg.norm(np.concatenate([gradient.ravel() for gradient in gradients.values()]))
    assert norm > 1
    assert trainer.step(EXAMPLES) == loss
    for name, gradient in gradients.items():
        g = gradient * (limit / (norm + 1e-6) if limit else 1)
        expected = before[name] * 0.95 - 0.1 * g / (abs(g) + 1e-8)
        np.testing.assert_allclose(trainer.parameters[name], expected, rtol=0, atol=1e-9)


def test_a_loss_that_is_not_finite_changes_nothing(written):
    trainer, twin = (stirred(trainer_of(written("llama"))) for _ in range(2))
    name = "blk.0.attn_v.weight.lora_b"
    trainer.parameters[name][0, 0] = np.nan
    with pytest.raises(ArithmeticError, match="the loss is not finite in step 1"):
        trainer.step(EXAMPLES)
    trainer.parameters[name] = twin.parameters[name]
    assert [trainer.step(EXAMPLES) for _ in range(2)] == [twin.step(EXAMPLES) for _ in range(2)]


def test_from_scratch(written):
    path = written("gpt2")
    trainer, twin, other = (trainer_of(path, rank=None, from_scratch=True, seed=seed) for seed in (1, 1, 2))
    first = trainer.parameters
    np.testing.assert_equal(dict(first), dict(twin.parameters))
    assert not np.array_equal(first["token_embd.weight"], other.parameters["token_embd.weight"])
    assert not np.array_equal(first["blk.0.ffn_up.weight"], first["blk.1.ffn_up.weight"])
    deviations = [first[f"blk.0.{name}.weight"].std() for name in ("ffn_up", "ffn_down", "attn_output")]
    assert deviations == pytest.approx([0.02, 0.01, 0.01], rel=0.05)
    assert {(name.split(".")[-1], *np.unique(a)) for name, a in first.items() if a.ndim == 1} == {
        ("weight", 1),
        ("bias", 0),
    }
    trainer.learning_rate = 0.01
    losses = [trainer.step(EXAMPLES) for _ in range(8)]
    assert losses[0] == pytest.approx(np.log(tiny.VOCABULARY), abs=0.2)
    assert losses[-1] < losses[0] / 2


def test_each_kind_of_example(tmp_path):
    path = tiny.write(tmp_path / "talker.gguf", *talker.contents())
    trainer = trainer_of(path)
    model = qcandle.load(path, device="numba")
    assert trainer.loss(["hello"]) == trainer.loss([model.tokenizer.encode("hello")])
    question = [{"role": "user", "content": "hi"}]
    (score,) = model.score(question, [[*b"yes", talker.END]])
    assert trainer.loss([[*question, {"role": "assistant", "content": "yes"}]]) == pytest.approx(-score.logprob / 4)


@pytest.mark.parametrize(
    ("name", "settings", "saying"),
    [
        ("mamba2", {}, "cannot train the architecture 'mamba2': the operation Scan has no gradient"),
        ("lfm2", {"targets": ["blk.2.ffn_up"]}, "the operation Convolve has no gradient"),
        ("llama", {"targets": ["attn_q", "q_proj"]}, "'q_proj' is no tensor of this model; there are token_embd, "),
        ("llama", {"targets": "attn_q"}, "targets is a list of names"),
        ("llama", {"targets": []}, "targets is a list of names"),
        ("llama", {"targets": ["attn_norm"]}, "'attn_norm' cannot be trained in this way"),
        ("llama-biases-tied", {"targets": ["token_embd"]}, "'token_embd' cannot be trained in this way"),
        ("mixtral", {"targets": ["ffn_gate_inp"]}, "'ffn_gate_inp' cannot be trained in this way"),
        ("mixtral", {"rank": None, "targets": ["ffn_up_exps"]}, "'ffn_up_exps' cannot be trained in this way"),
        ("llama-epsilon-gains", {"rank": None, "from_scratch": True}, "cannot be trained from scratch"),
        ("llama", {"from_scratch": True}, "it needs rank=None"),
        ("llama", {"rank": 0}, "rank must be a whole number"),
        ("llama", {"rank": None, "alpha": 2}, "alpha scales an adapter"),
        ("llama", {"alpha": 0}, "alpha must be above 0"),
        ("llama", {"alpha": 1e-60}, "alpha must be above 0"),
        ("llama", {"learning_rate": float("nan")}, "learning_rate must be a number"),
        ("llama", {"betas": (0.9, 1)}, "a beta must be a number that is at least 0 and below 1"),
        ("llama", {"seed": -1}, "seed must be a whole number"),
        ("llama", {"device": "tpu"}, "there is no device 'tpu' that trains"),
    ],
)
def test_bad_settings(written, name, settings, saying):
    with pytest.raises(qcandle.QcandleError, match=saying):
        trainer_of(written(name), **settings)


def test_an_encoder_is_refused(tmp_path):
    with pytest.raises(qcandle.QcandleError, match="cannot train this 'bert' model: it is an encoder"):
        trainer_of(tiny.write(tmp_path / "bert.gguf", *encoders.contents("bert")))


def test_bad_examples_and_assignments(talker_path):
    trainer = trainer_of(talker_path)
    for examples, saying in [
        ([], "there are no examples"),
        ("hello", "examples is a list, not a str"),
        ([1, 2], "example 0: an example is a str, a list of ids or a list of messages"),
        (["hello", [5]], "example 1: there is nothing to learn"),
        ([[1, 263]], "token id 263 is out of range"),
        ([[1, 2.5]], "a flat sequence of integers"),
        ([[1] * 702], "it has 702 tokens, but the context holds 700"),
        ([[{"role": "user", "content": "hi"}]], 'no message with the role "assistant"'),
    ]:
        with pytest.raises(qcandle.QcandleError, match=saying):
            trainer.step(examples)
    name = "blk.0.attn_q.weight.lora_a"
    for key, array, saying in [
        ("x", 0, "not among"),
        (name, np.ones(96), "has the shape"),
        (name, "a", "real numbers"),
    ]:
        with pytest.raises(qcandle.QcandleError, match=saying):
            trainer.parameters[key] = array
