"""Whole runs on the `cpu` device, from real weights."""

import pytest

import qcandle

pytestmark = pytest.mark.slow


def test_ten_steps_from_gpt2(project):
    """llm.c's own test: one batch of 4 by 64, again and again, with AdamW at 1e-4."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    name = "openai-community/gpt2"
    trainer = qcandle.Trainer(name, rank=None, learning_rate=1e-4, weight_decay=0.01, max_gradient_norm=None)
    ids = trainer.tokenizer.encode((project / "LICENSE").read_text(encoding="utf-8") * 2)
    batch = [ids[start : start + 65] for start in range(0, 256, 64)]
    losses = [trainer.step(batch) for _ in range(10)]
    del trainer

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()  # without dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01)
    tokens = torch.tensor(batch)
    expected = []
    for _ in range(10):
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert expected[-1] < expected[0] / 2
    assert losses == pytest.approx(expected, abs=0.01)
