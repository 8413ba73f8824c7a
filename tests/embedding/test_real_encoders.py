"""Published weights at the default precision, against transformers."""

import numpy as np
import pytest

import qcandle

pytestmark = pytest.mark.slow
TEXTS = [
    "Berlin has about 3.7 million inhabitants, on an area of 891 square kilometres.",
    "Die Hauptstadt von Frankreich ist Paris, und das Café öffnet früh.",
    "東京は日本の首都です。",
    "?",
    "query: how much protein should a runner eat?",
    "The harbour town lies on a narrow spit between two estuaries. Its first lighthouse was built of driftwood. " * 30,
]


def in_transformers(name, class_name, *texts):
    """(the model's first output, the attention mask)"""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(*texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
    with torch.no_grad():
        return getattr(transformers, class_name).from_pretrained(name)(**batch)[0].numpy(), batch.attention_mask.numpy()


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_vectors(name):
    states, mask = in_transformers(name, "AutoModel", TEXTS)
    sums = (states * mask[..., None]).sum(axis=1)
    cosines = (qcandle.load(name).embed(TEXTS, truncate=True) * sums).sum(axis=1) / np.linalg.norm(sums, axis=1)
    assert cosines.min() > 0.998


def test_scores():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    logits, _ = in_transformers(name, "AutoModelForSequenceClassification", [query] * len(TEXTS), TEXTS)
    scores = qcandle.load(name).rerank(query, TEXTS, truncate=True)
    np.testing.assert_allclose(scores, logits[:, 0], atol=0.2)
    assert scores.argmax() == 0
