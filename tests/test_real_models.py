"""Published weights, from the hub."""

import json

import numpy as np
import pytest
from support import references
from support.processes import run

import qcandle

pytestmark = pytest.mark.slow
TEXT = "The harbour town lies on a narrow spit between two estuaries. Its first lighthouse was built of driftwood."


@pytest.mark.parametrize("device", ["cpu", "numba"])
def test_the_readmes_model_knows_paris(smol, device):
    options = "--temperature", 0, "-n", 200, "--json", "--device", device
    found = json.loads(run("run", smol, "--prompt", "What is the capital of France?", *options).stdout)
    assert ("Paris" in found["text"], found["finish_reason"]) == (True, "stop")


def test_gpt2_continues_sensibly_at_q8_0():
    prompt = "The capital of France is Paris, and the capital of Italy is"
    assert qcandle.load("openai-community/gpt2").generate(prompt, temperature=0, max_tokens=2).text == " Rome."


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_tokens_and_logits_are_transformers(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, ids = qcandle.load(f"{name}:F32"), transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(torch.tensor([ids])).logits
    assert model.tokenizer.encode(TEXT) == ids
    assert (
        np.mean(references.divergences(theirs[0].detach().numpy(), model.context().feed(ids, all_logits=True))) < 1e-5
    )
