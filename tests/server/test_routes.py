"""llama.cpp's routes, the fields of other servers, several models, other sites, metrics and the log."""

import json
import re
import subprocess
import urllib.request

import numpy as np
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from support import formats
from support.processes import QCANDLE, fails
from support.replies import HI, model_with
from support.scripted import Script
from support.serving import serving

from qcandle.server.app import create_app
from qcandle.server.settings import Settings

CHAT = "/v1/chat/completions"
CODE = formats.OBJECTS + "{# <|fim_prefix|><|fim_suffix|><|fim_middle|><|file_sep|><|repo_name|> #}"


def client_of(model, address="http://localhost:8000", **settings):
    return TestClient(create_app({"talker": model}, Settings(**settings)), base_url=address)


@pytest.fixture(scope="module")
def client(model):
    with client_of(model) as running:
        yield running


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    model = model_with(CODE, tmp_path_factory.mktemp("coder"))
    script = Script(model)
    with client_of(model, context_length=100) as running:
        yield running, script


def test_tokenize_and_detokenize(client):
    found = client.post("/tokenize", json={"content": "hello<|im_end|>é", "with_pieces": True}).json()["tokens"]
    assert [entry["piece"] for entry in found] == ["hell", "o", "<|im_end|>", [195], [169]]
    ids = [entry["id"] for entry in found]
    assert client.post("/detokenize", json={"tokens": ids}).json() == {"content": "hello<|im_end|>é"}
    assert 261 not in client.post("/tokenize", json={"content": "<|im_end|>", "parse_special": False}).json()["tokens"]
    assert client.post("/detokenize", json={"tokens": [999]}).status_code == 400


def test_infill_puts_the_gap_last(coder, client):
    running, script = coder
    body = {
        "input_prefix": "def f(",
        "prompt": "a",
        "input_suffix": "):",
        "input_extra": [{"filename": "u", "text": "v"}],
    }
    script.will_say(", b", ", b", ", b")
    found = running.post("/infill", json=body).json()
    assert (found["content"], found["stop_type"], found["truncated"]) == (", b", "eos", False)
    gap = "<|fim_prefix|>def f(a<|fim_suffix|>):<|fim_middle|>"
    assert script.prompts[-1] == f"<|repo_name|>project\n<|file_sep|>u\nv<|file_sep|>current\n{gap}"
    lines = running.post("/infill", json=body | {"stream": True}).text.split("\n\n")
    assert "".join(json.loads(line.removeprefix("data: "))["content"] for line in lines if line) == ", b"
    found = running.post("/v1/completions", json={"prompt": "def f(a", "suffix": "):"}).json()
    assert (found["choices"][0]["text"], script.prompts[-1]) == (", b", gap)
    assert "no fill-in-the-middle tokens" in client.post("/infill", json=body).json()["error"]["message"]


def test_infill_keeps_what_is_near_the_gap_and_ends_at_a_shallow_line(coder):
    running, script = coder
    script.will_say("x\n    y\n  z")
    body = {"input_prefix": "a" * 200 + "near", "input_suffix": "close" + "b" * 200, "n_indent": 4}
    found = running.post("/infill", json=body).json()
    assert (found["content"], found["truncated"], found["tokens_evaluated"]) == ("x\n    y\n  ", True, 75)
    assert "near<|fim_suffix|>close" in script.prompts[-1]


def test_the_infill_sampler_ends_where_the_model_is_unsure(coder):
    body = {"input_prefix": "a", "input_suffix": "b", "n_predict": 9, "seed": 0, "ignore_eos": False}
    unsure = {"logit_bias": dict.fromkeys(range(30, 70), 100), "top_k": 40, "min_p": 0, "top_p": 1}
    counts = [
        coder[0].post("/infill", json=body | unsure | samplers).json()["tokens_predicted"]
        for samplers in ({}, {"samplers": ["top_k", "top_p", "infill"]})
    ]
    assert counts[0] == 9 > counts[1]


@pytest.mark.parametrize(
    "field",
    [
        {"grammar": 'root ::= "77"'},
        {"guided_grammar": 'start: "77"'},
        {"regex": "7{2}"},
        {"guided_regex": "7{2}"},
        {"guided_choice": ["77"]},
        {"json_schema": {"const": 77}},
        {"guided_json": '{"const": 77}'},
        {"structured_outputs": {"regex": "77"}},
        {"response_format": {"type": "json_object", "schema": {"const": 77}}},
        {"response_format": {"type": "json_schema", "schema": {"const": 77}}},
    ],
)
def test_each_way_to_ask_for_a_constraint(client, field):
    assert client.post(CHAT, json={"messages": HI} | field).json()["choices"][0]["message"]["content"] == "77"
    assert client.post("/v1/completions", json={"prompt": "x"} | field).json()["choices"][0]["text"] == "77"


@pytest.mark.parametrize(
    ("refused", "harmless"),
    [
        ({"mirostat": 2}, {"mirostat": 0}),
        ({"typical_p": 0.5}, {"typical_p": 1.0}),
        ({"min_tokens": 5}, {"min_tokens": None}),
        ({"samplers": ["temperature", "top_k"]}, {"samplers": ["top_k", "temperature"]}),
        ({"regex": "a", "guided_regex": "b"}, {"regex": "a", "guided_regex": "a"}),
        ({"reasoning_effort": "lots"}, {"user": "me", "store": False, "metadata": {}}),
    ],
)
def test_a_field_that_would_change_the_answer_is_honoured_or_refused(client, refused, harmless):
    body = {"messages": HI, "max_tokens": 1}
    assert next(iter(refused)) in client.post(CHAT, json=body | refused).json()["error"]["message"]
    assert client.post(CHAT, json=body | harmless).status_code == 200


def test_llama_cpps_names_for_settings(client, model):
    found = client.post(CHAT, json={"messages": HI, "n_predict": 300, "ignore_eos": True, "seed": 1}).json()
    assert found["usage"]["completion_tokens"] == 300
    found = client.post("/v1/completions", json={"prompt": "x", "repetition_penalty": 9, "temperature": 0}).json()
    expected = model.generate("x", repeat_penalty=9, repeat_last_n=-1, temperature=0, max_tokens=16)
    assert found["choices"][0]["text"] == expected.text


@pytest.mark.parametrize(
    ("address", "origin", "status"),
    [
        ("http://localhost:8000", None, 200),
        ("http://localhost:8000", "http://localhost:8000", 200),
        ("http://192.168.1.5:8000", "http://192.168.1.5:8000", 200),
        ("http://localhost:8000", "https://app.example", 200),
        ("http://localhost:8000", "https://other.example", 403),
        ("http://localhost:8000", "http://localhost:3000", 403),
        ("http://localhost:8000", "null", 403),
        ("http://rebound.example:8000", "http://rebound.example:8000", 403),
    ],
)
def test_only_named_sites_may_use_the_server(model, address, origin, status):
    """As text, which a browser sends without asking first."""
    with client_of(model, address, cors_origins=["https://app.example"]) as client:
        headers = {"content-type": "text/plain"} | ({"origin": origin} if origin else {})
        response = client.post("/v1/completions", content='{"prompt": "x", "max_tokens": 1}', headers=headers)
    assert response.status_code == status
    assert ("access-control-allow-origin" in response.headers) == (origin == "https://app.example")


def test_a_named_site_may_send_the_key(model):
    with client_of(model, cors_origins=["https://app.example"], api_key="k") as client:
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        statuses = [
            client.options(CHAT, headers=asking | {"origin": origin}).status_code
            for origin in ("https://app.example", "https://other.example")
        ]
        assert statuses == [200, 400]
        assert [client.get(path).status_code for path in ("/", "/page/main.js", "/page/no", "/metrics")] == [
            *(200, 200, 404, 401)
        ]


def test_metrics_count_what_was_served(model):
    with client_of(model) as client:
        usage = client.post(CHAT, json={"messages": HI, "max_tokens": 5, "ignore_eos": True, "n": 2}).json()["usage"]
        client.post(CHAT, json={})
        client.get("/a/secret")
        text = client.get("/metrics").text
    found = {(s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples}
    assert found["qcandle_prompt_tokens_total", "talker"] == usage["prompt_tokens"]
    assert found["qcandle_generated_tokens_total", "talker"] == 10
    assert [found["qcandle_requests_total", CHAT, status] for status in ("200", "400")] == [1, 1]
    assert (found["qcandle_first_token_seconds_count", "talker"], "secret" in text) == (1, False)


def test_the_log_has_counts_and_no_text(talker_path):
    with subprocess.Popen(
        [*QCANDLE, "serve", talker_path, "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            address = next(found[1] for line in process.stderr if (found := re.search(r"chat at (\S+)/", line)))
            body = json.dumps({"prompt": "secret", "max_tokens": 3, "ignore_eos": True}).encode()
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/v1/completions", body).close()
            line = process.stderr.readline()
        finally:
            process.kill()
    assert re.fullmatch(
        r"\S+ 127.0.0.1 POST /v1/completions 200 \S+s model=talker prompt=6 cached=0 generated=3\n", line
    )


def test_several_models_by_name(talker_path, model, tmp_path):
    thinker = model_with(formats.TAGS, tmp_path)
    flags = (tmp_path / "model.gguf", "--name", "", "--name", "thinker", "--reasoning-format", "none")
    with serving(talker_path, *flags) as server:
        assert [card["id"] for card in server.ask("/v1/models")[1]["data"]] == ["talker", "thinker"]
        for name, meant in (("talker", model), ("thinker", thinker), (None, model)):
            found = server.ask(CHAT, {"model": name, "messages": HI, "seed": 1, "max_tokens": 9})[1]
            assert found["choices"][0]["message"]["content"] == meant.generate(HI, seed=1, max_tokens=9).text
            found = server.ask("/v1/embeddings", {"model": name, "input": "a"})[1]
            np.testing.assert_allclose(found["data"][0]["embedding"], meant.embed("a"), atol=1e-6)
        status, found = server.ask(CHAT, {"model": "gpt-4", "messages": HI})
        assert (status, "'talker', 'thinker'" in found["error"]["message"]) == (404, True)
    fails("serve", talker_path, talker_path, status=2, saying="two models are called")
