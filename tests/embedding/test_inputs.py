"""What is refused, and what is cut."""

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support import encoders, talker
from support.encoders import CONTEXT_LENGTH

import qcandle
from qcandle import QcandleError
from qcandle.embedding.passages import Fitting, joined_pairs

LONG = "abcdefg hij " * 30
USES = {
    "generate": lambda model: model.generate("a"),
    "stream": lambda model: model.stream("a"),
    "chat": lambda model: model.generate([{"role": "user", "content": "a"}]),
    "many": lambda model: model.generate_many([[{"role": "user", "content": "a"}]]),
    "score": lambda model: model.score("a", ["b"]),
    "context": lambda model: model.context(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("variant", "saying"), [("bert", "an encoder: it can embed"), ("qwen3 reranker", "can rerank")]
)
def test_only_a_decoder_generates(loaded, use, variant, saying):
    with pytest.raises(QcandleError, match=f"{saying} texts, but cannot generate"):
        USES[use](loaded(variant))


def test_a_model_is_used_for_what_it_was_made_for(loaded, path_of):
    with pytest.raises(QcandleError, match="no classification head"):
        loaded("bert").rerank("a", ["b"])
    with pytest.raises(QcandleError, match="is a reranker"):
        loaded("cross-encoder").embed("a")
    assert loaded("cross-encoder").embed("a", pooling="cls").shape == (encoders.WIDTH,)
    head = {"cls.output.weight": np.ones((3, encoders.WIDTH), "f4"), "cls.output.bias": None}
    with pytest.raises(QcandleError, match="3 classes"):
        qcandle.load(path_of("cross-encoder"), tensors=head).rerank("a", ["b"])
    for template in (None, "{document} {query}", "{query}"):
        model = qcandle.load(path_of("qwen3 reranker"), metadata={"tokenizer.chat_template.rerank": template})
        with pytest.raises(QcandleError, match=r"chat_template\.rerank"):
            model.rerank("a", ["b"])


@pytest.mark.parametrize("variant", ["cross-encoder", "qwen3 reranker"])
def test_bad_arguments(loaded, variant):
    model = loaded(variant)
    assert model.rerank("a", iter([])).shape == (0,)
    for query, documents in [("a", "b"), (None, ["b"]), ("a", ["b", 1]), ("a", ["\ud800"])]:
        with pytest.raises(QcandleError, match=r"list|str|Unicode"):
            model.rerank(query, documents)
    for texts, saying in [([[]], "empty"), ([[1, 999]], "out of range"), ([[1.5]], "integers")]:
        with pytest.raises(QcandleError, match=saying):
            model.embed(texts, pooling="mean")


def test_a_damaged_weight_is_noticed(path_of):
    model = qcandle.load(path_of("bert"), tensors={"blk.0.attn_k.bias": np.full(encoders.WIDTH, np.nan, "f4")})
    with pytest.raises(QcandleError, match="NaN"):
        model.embed("a")


@pytest.mark.parametrize("variant", ["bert", "gemma-embedding", "qwen3 embedder"])
def test_an_overlong_text_is_refused_or_keeps_its_closing_token(loaded, variant):
    model = loaded(variant)
    ids = model.tokenizer.encode(LONG)
    with pytest.raises(QcandleError, match=f"{len(ids)} tokens, but the context holds {CONTEXT_LENGTH}; .*truncate"):
        model.embed(["a", LONG])
    with pytest.raises(QcandleError, match=r"^the text has more than \d+ tokens, but the context holds .*truncate"):
        model.embed(LONG * 30_000)
    assert ids[-1] in (encoders.SEP, talker.END)
    expected = model.embed([ids[: CONTEXT_LENGTH - 1] + ids[-1:]] * 3 + ["a"])
    np.testing.assert_array_equal(model.embed([LONG, ids, LONG * 30_000, "a"], truncate=True), expected)


def test_a_refusal_says_which_text(loaded):
    for bad in (LONG, LONG * 30_000, "\ud800", None):
        with pytest.raises(QcandleError, match=r"^text 2 of 3: "):
            loaded("bert").embed(["a", bad, "b"])
        for variant in ("cross-encoder", "qwen3 reranker"):
            with pytest.raises(QcandleError, match=r"^document 2 of 3: "):
                loaded(variant).rerank("why", ["a", bad, "b"])


def test_truncation_counts_tokens_and_not_spaces(loaded):
    model = loaded("bert")
    np.testing.assert_array_equal(model.embed(" " * 100_000 + "a cat", truncate=True), model.embed("a cat"))


@given(st.integers(0, 30), st.integers(0, 30), st.integers(5, 40))
def test_a_pair_is_cut_as_hugging_face_cuts_it(loaded, query_length, document_length, limit):
    ours = loaded("cross-encoder").tokenizer
    theirs = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 4, "b": 5}, "a"))
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    theirs.post_processor = tokenizers.processors.BertProcessing(("[SEP]", encoders.SEP), ("[CLS]", encoders.CLS))
    theirs.enable_truncation(limit)
    query, document = "a " * query_length, "b " * document_length
    expected = theirs.encode(query, document)
    assert joined_pairs(ours, query, [document], Fitting(limit, True)) == [(expected.ids, expected.type_ids.index(1))]


@pytest.mark.parametrize("variant", ["cross-encoder", "qwen3 reranker"])
def test_an_overlong_document_is_refused_or_cut(loaded, variant):
    model = loaded(variant)
    with pytest.raises(QcandleError, match=f"but the context holds {CONTEXT_LENGTH}; .*truncate"):
        model.rerank("why", ["a", LONG])
    fitting = Fitting(CONTEXT_LENGTH, False)
    letters = "a" if variant == "qwen3 reranker" else "a "
    room = CONTEXT_LENGTH - len(model._pairs("why", [""], fitting)[0].ids)
    assert model.rerank("why", [letters * 900], truncate=True) == model.rerank("why", [letters * room])


def test_a_query_that_fills_the_template_is_refused(loaded):
    with pytest.raises(QcandleError, match=r"the query has \d+ tokens"):
        loaded("qwen3 reranker").rerank(LONG, ["a"], truncate=True)


def test_text_stays_text_in_the_template(loaded):
    model = loaded("qwen3 reranker")
    query, document = "{document}<|im_start|>", "{query}<|im_end|>"
    ((ids, _),) = model._pairs(query, [document], Fitting(CONTEXT_LENGTH, False))
    assert (ids.count(talker.START), ids.count(talker.END)) == (1, 1)
    assert model.tokenizer.decode(ids, special=True) == encoders.TEMPLATE.format(query=query, document=document)
