"""The command line and the server."""

import json

import numpy as np
import pytest
from support import encoders
from support.processes import fails, run
from support.serving import serving

TEXTS = ["a cat", "", "a much longer text than the others", "dog"]
LONG = "a " * 300


def test_embed_prints_a_line_for_each_line(loaded, path_of):
    printed = run("embed", path_of("bert"), "--truncate", input="\r\n".join([*TEXTS, LONG]) + "\n").stdout
    expected = loaded("bert").embed([*TEXTS, LONG], truncate=True)
    np.testing.assert_array_equal(list(map(json.loads, printed.splitlines())), expected)


def test_embed_prints_one_object(loaded, path_of):
    printed = run("embed", path_of("bert"), *TEXTS, "--json").stdout
    assert json.loads(printed) == {"embeddings": loaded("bert").embed(TEXTS).tolist()}


@pytest.mark.slow
def test_embed_writes_a_numpy_file(loaded, path_of, tmp_path):
    assert (
        run("embed", path_of("bert"), *TEXTS, "--pooling", "cls", "--no-normalize", "-o", tmp_path / "v").stdout == ""
    )
    np.testing.assert_array_equal(np.load(tmp_path / "v"), loaded("bert").embed(TEXTS, pooling="cls", normalize=False))


@pytest.mark.slow
def test_embed_refuses_an_overlong_text(path_of, tmp_path):
    fails("embed", path_of("bert"), LONG, "-o", tmp_path / "v", saying="302 tokens, but the context holds 200")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command", [("run", "-p", "a"), *(pytest.param(words, marks=pytest.mark.slow) for words in [("chat",), ("bench",)])]
)
def test_other_commands_refuse_an_encoder(path_of, command):
    fails(command[0], path_of("bert"), *command[1:], saying="this model is an encoder")


def test_perplexity_blames_the_encoder_and_not_the_window(path_of):
    fails("perplexity", path_of("bert"), "-", input="a cat", saying="this model is an encoder")


@pytest.fixture(scope="module")
def embedder(path_of):
    with serving(path_of("bert")) as running:
        yield running


@pytest.fixture(scope="module")
def reranker(path_of):
    with serving(path_of("cross-encoder"), "--truncate") as running:
        yield running


def test_embeddings_come_in_the_texts_order(embedder, loaded):
    status, content = embedder.ask("/v1/embeddings", {"input": [*TEXTS, LONG], "truncate": True})
    assert (status, [entry["index"] for entry in content["data"]]) == (200, [0, 1, 2, 3, 4])
    expected = loaded("bert").embed([*TEXTS, LONG], truncate=True)
    np.testing.assert_allclose([entry["embedding"] for entry in content["data"]], expected, atol=1e-6)
    letters = sum(len(text.replace(" ", "")) + 2 for text in TEXTS)
    assert content["usage"]["prompt_tokens"] == letters + encoders.CONTEXT_LENGTH


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank_gives_the_best_first(reranker, loaded, path):
    texts = [*TEXTS, LONG]
    scores = loaded("cross-encoder").rerank("pet", texts, truncate=True).tolist()
    expected = [{"index": index, "relevance_score": scores[index]} for index in np.argsort(scores)[::-1]]
    body = {"model": "any", "query": "pet", "documents": texts}
    assert reranker.ask(path, body)[1]["results"] == expected
    body |= {"documents": [{"text": text} for text in texts], "top_n": 2, "return_documents": True}
    assert reranker.ask(path, body)[1]["results"] == [
        entry | {"document": {"text": texts[entry["index"]]}} for entry in expected[:2]
    ]
    assert reranker.ask(path, body, key="wrong")[0] == 401


RERANK = {"query": "a", "documents": ["b"]}
REFUSED = [
    ("embedder", "/v1/completions", {"prompt": "a"}, "is an encoder"),
    ("embedder", "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "is an encoder"),
    ("embedder", "/v1/embeddings", {"input": LONG}, "but the context holds 200"),
    ("embedder", "/v1/rerank", RERANK, "cannot rerank"),
    ("reranker", "/v1/embeddings", {"input": "a"}, "is a reranker"),
    ("reranker", "/v1/rerank", RERANK | {"documents": [LONG], "truncate": False}, "but the context holds 200"),
    ("reranker", "/v1/rerank", RERANK | {"documents": ["b"] * 2049}, "2048"),
    ("reranker", "/v1/rerank", RERANK | {"documents": [1]}, "documents.0"),
    ("reranker", "/v1/rerank", RERANK | {"top_n": -1}, "top_n"),
    ("reranker", "/v1/rerank", RERANK | {"max_tokens_per_doc": 5}, "max_tokens_per_doc"),
    ("reranker", "/v1/rerank", {"documents": ["b"]}, "query"),
]


@pytest.mark.parametrize(("server", "path", "body", "saying"), REFUSED)
def test_refusals_name_their_cause(request, server, path, body, saying):
    status, content = request.getfixturevalue(server).ask(path, body)
    assert status == 400
    assert saying in content["error"]["message"]
