"""Each encoder and head, against plain float64 and against llama.cpp."""

import gguf
import numpy as np
import pytest
from support import encoders, talker
from support.encoders import CLS, SEP, Reference

import qcandle

TEXTS = ["a cat", "", "the quick brown fox jumps over the lazy dog " * 3, "seventeen letters"]
QUERY = "which fox"
EMBEDDERS = {"bert": "mean", "nomic-bert": "cls", "gemma-embedding": "mean", "qwen3 embedder": "last"}
EMBEDDERS |= {"jina-bert-v3": "mean", "modern-bert": "cls", "eurobert": "last"}
RERANKERS = ["cross-encoder", "roberta cross-encoder", "qwen3 reranker"]


def each_way(variants):
    """Other tests have the numba device's operations, and the same graphs on the CPU."""
    for variant in variants:
        yield from [(variant, "cpu", "F32"), (variant, "cpu", "Q8_0")]
        yield pytest.param(variant, "numba", "Q8_0", marks=() if variant == "cross-encoder" else pytest.mark.slow)


def reference(variant, path):
    tensors = gguf.GGUFReader(path).tensors
    return Reference(variant, {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors})


def tolerance(variant, device, matrices):
    if device == "cpu" and matrices == "Q8_0":
        return 0.06
    return 3e-3 if device == "cpu" and "qwen3" in variant else 2e-5  # a decoder's cache is float16


@pytest.mark.parametrize(("variant", "device", "matrices"), list(each_way(EMBEDDERS)))
def test_vectors(loaded, path_of, variant, device, matrices):
    model = loaded(variant, matrices, device)
    truth = reference(variant, path_of(variant, matrices))
    states = [truth.states(model.tokenizer.encode(text)) for text in TEXTS]
    for pooling in (None, "mean", "cls", "last"):
        expected = [truth.vector(rows, pooling or EMBEDDERS[variant]) for rows in states]
        found = model.embed(TEXTS, pooling=pooling, normalize=False)
        np.testing.assert_allclose(found, expected, atol=2 * tolerance(variant, device, matrices))
    np.testing.assert_allclose(np.linalg.norm(model.embed(TEXTS), axis=1), 1, rtol=1e-6)


def pair(model, variant, document):
    """The ids, and where the document starts."""
    if variant == "qwen3 reranker":
        return model.tokenizer.encode(encoders.TEMPLATE.format(query=QUERY, document=document), parse_special=True), 0
    first, second = (model.tokenizer.encode(text, add_special=False) for text in (QUERY, document))
    return [CLS, *first, SEP, *second, SEP], len(first) + 2


def score(truth, ids, second_text):
    if ids[0] == talker.START:
        yes, no = np.exp(truth.linear("cls.output", truth.states(ids)[-1]))
        return yes / (yes + no)
    return truth.linear("cls.output", np.tanh(truth.linear("cls", truth.states(ids, second_text)[0])))[0]


@pytest.mark.parametrize(("variant", "device", "matrices"), list(each_way(RERANKERS)))
def test_scores(loaded, path_of, variant, device, matrices):
    model = loaded(variant, matrices, device)
    truth = reference(variant, path_of(variant, matrices))
    expected = [score(truth, *pair(model, variant, text)) for text in TEXTS]
    found = model.rerank(QUERY, TEXTS)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=tolerance(variant, device, matrices) / 3)


@pytest.mark.parametrize(
    ("missing", "saying"), [(["cls.weight", "cls.bias"], "no pooler"), (["token_types.weight"], "DistilBERT")]
)
def test_a_head_that_llama_cpps_converter_spoils_is_refused(path_of, missing, saying):
    with pytest.raises(qcandle.QcandleError, match=saying):
        qcandle.load(path_of("cross-encoder"), tensors=dict.fromkeys(missing))


def test_a_dense_layer_sets_the_width(path_of):
    model = qcandle.load(path_of("gemma-embedding"), tensors={"dense_3.weight": None})
    assert (model.embed([]).shape, model.embed("a").shape) == ((0, encoders.HIDDEN), (encoders.HIDDEN,))


@pytest.mark.parametrize(
    ("key", "value"),
    [("attention.causal", True), ("hidden_activation", "relu"), ("classifier.activation", "gelu")],
)
def test_a_setting_that_is_not_honoured_is_refused(path_of, key, value):
    with pytest.raises(qcandle.QcandleError, match=key):
        qcandle.load(path_of("cross-encoder"), metadata={f"bert.{key}": value})


def test_modern_berts_head_is_refused(path_of):
    with pytest.raises(qcandle.QcandleError, match="classification heads"):
        qcandle.load(path_of("modern-bert"), tensors={"cls.output.weight": np.ones(encoders.WIDTH, "f4")})


def test_more_positions_than_the_table_has_are_refused(path_of):
    with pytest.raises(qcandle.QcandleError, match="position_embd"):
        qcandle.load(path_of("bert"), metadata={"bert.context_length": encoders.CONTEXT_LENGTH + 1})


def in_llama_cpp(path, ids, pooling, width):
    llama_cpp = pytest.importorskip("llama_cpp")
    peer = llama_cpp.Llama(str(path), embedding=True, pooling_type=pooling, n_threads_batch=1, verbose=False)
    peer._batch.add_sequence(ids, 0, True)
    peer._ctx.decode(peer._batch)
    return llama_cpp.llama_get_embeddings_seq(peer.ctx, 0)[:width]


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*EMBEDDERS, "roberta cross-encoder", "qwen3 reranker"])
def test_llama_cpp_agrees(loaded, path_of, variant):
    """It has no second type of token, so BERT's pairs cannot be compared."""
    model = loaded(variant)
    text = TEXTS[2]
    if variant in EMBEDDERS:
        expected = in_llama_cpp(path_of(variant), model.tokenizer.encode(text), -1, encoders.WIDTH)
        np.testing.assert_allclose(model.embed(text, normalize=False), expected, atol=5e-3)
    else:
        expected = in_llama_cpp(path_of(variant), pair(model, variant, text)[0], 4, 1)
        np.testing.assert_allclose(model.rerank(QUERY, [text]), expected, atol=2e-3)
