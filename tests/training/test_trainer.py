"""`Trainer` on the `numba` device, where differences are exact enough to check every gradient."""

import numpy as np
import pytest
from support import references, tiny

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
        ("llama-epsilon-gains", {"rank": None}),
        ("phi3", {"alpha": 7}),
        ("llama", {"alpha": 0.7, "targets": ["token_embd", "output", "blk.1.attn_k"]}),
        ("deepseek2", {}),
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
