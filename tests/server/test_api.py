"""A real server on loopback, driven by OpenAI's client."""

import json
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from support import talker
from support.serving import FOR_EVER, KEY, serving

HI = [{"role": "user", "content": "hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "42"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def server(talker_path):
    with serving(talker_path, "--max-body-bytes", 50_000, "--parallel", 4, "--queue", 16) as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def test_models_and_health(client, server):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("talker").id] == ["talker"]
    assert server.ask("/health", key="none")[1]["status"] == "ok"


def test_chat_whole_and_streamed(client, model):
    expected = model.generate(HI, seed=1, max_tokens=20, logprobs=2, template_variables={"mood": "odd"})
    request = {
        "model": "any",
        "messages": HI,
        "seed": 1,
        "max_completion_tokens": 20,
        "logprobs": True,
        "top_logprobs": 2,
    }
    request["extra_body"] = {"chat_template_kwargs": {"mood": "odd"}}
    whole = client.chat.completions.create(**request)
    *chunks, usage = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (
        whole.choices[0].message.content
        == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        == expected.text
    )
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == expected.finish_reason
    streamed = [entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content]
    assert whole.choices[0].logprobs.content == streamed
    assert [(e.logprob, len(e.top_logprobs)) for e in streamed] == [(e.logprob, 2) for e in expected.logprobs]
    assert (usage.usage.prompt_tokens, usage.usage.completion_tokens) == (
        len(expected.prompt_tokens),
        len(expected.tokens),
    )
    assert usage.usage.prompt_tokens_details.cached_tokens == len(expected.prompt_tokens) - 1


def test_completions_of_several_prompts_with_stops(client, model):
    letters = {"logit_bias": dict.fromkeys(range(97, 100), 100), "temperature": 5}
    found = client.completions.create(model="m", prompt=["a", "b"], n=2, seed=7, stop=["ab"], **letters)
    assert [choice.text for choice in found.choices] == [
        model.generate(p, seed=s, stop="ab", max_tokens=16, **letters).text for p in "ab" for s in (7, 8)
    ]


@pytest.mark.parametrize("bias", [{}, {talker.END: 100}])
def test_an_echo_scores_the_prompt_as_evaluation_clients_read_it(client, model, bias):
    ids = list(range(30, 130))
    (choice,) = client.completions.create(
        model="m", prompt=[ids], max_tokens=1, echo=True, logprobs=1, temperature=0, logit_bias=bias
    ).choices
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[10:-1] == model.score(ids[:10], [ids[10:]])[0].token_logprobs
    assert choice.text.startswith(model.tokenizer.decode(ids))


@pytest.mark.parametrize("encoding", ["float", openai.omit])
def test_embeddings(client, model, encoding):
    found = client.embeddings.create(model="m", input=["one", "two"], encoding_format=encoding)
    np.testing.assert_allclose([entry.embedding for entry in found.data], model.embed(["one", "two"]), atol=1e-6)


def test_response_format_and_a_round_of_tool_calling(client):
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    assert json.loads(
        client.chat.completions.create(model="m", messages=HI, response_format=schema).choices[0].message.content
    )["city"] in ("Oslo", "42")
    request = {"model": "m", "tools": [WEATHER], "tool_choice": "required", "seed": 1}
    (choice,) = client.chat.completions.create(messages=HI, **request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, list(json.loads(call.function.arguments))) == (
        "tool_calls",
        "weather",
        ["city"],
    )
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(messages=HI, stream=True, **request)]
    assert "".join(d.tool_calls[0].function.arguments for d in deltas if d.tool_calls) == call.function.arguments
    history = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert (
        client.chat.completions.create(model="m", messages=history, tools=[WEATHER], max_tokens=3)
        .choices[0]
        .message.tool_calls
        is None
    )


def test_tools_keep_their_own_definitions(client):
    def tool(name):
        parameters = CITY | {"properties": {"city": {"$ref": "#/$defs/City"}}, "$defs": {"City": {"const": name}}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    found = client.chat.completions.create(
        model="m",
        messages=HI,
        tools=[tool("a"), tool("b")],
        tool_choice="required",
        n=8,
        seed=0,
        temperature=50,
        extra_body={"min_p": 0, "top_p": 1},
    )
    calls = {(c.function.name, c.function.arguments) for choice in found.choices for c in choice.message.tool_calls}
    assert calls == {("a", '{"city": "a"}'), ("b", '{"city": "b"}')}


@pytest.mark.parametrize("letters", [b"ab", b"a{"])
def test_a_plain_answer_streams_while_tools_are_on_offer(client, letters):
    request = {"model": "m", "messages": HI, "tools": [WEATHER], "max_tokens": 40, "seed": 0, "temperature": 9}
    request |= {"logit_bias": dict.fromkeys(letters, 100), "extra_body": {"top_k": 2}}
    pieces = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**request, stream=True)]
    assert "".join(pieces) == client.chat.completions.create(**request).choices[0].message.content
    assert sum(map(bool, pieces)) >= 20


MALFORMED = [
    ("/v1/completions", b"{", 400),
    ("/v1/completions", b"\xff", 400),
    ("/v1/completions", b'{"prompt": "x", "temperature": NaN}', 400),
    ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
    ("/v1/completions", {"prompt": "x" * 800}, 400),
    ("/v1/completions", {"prompt": [999]}, 400),
    ("/v1/completions", {"prompt": []}, 400),
    ("/v1/completions", {"prompt": "x", "top_p": 7}, 400),
    ("/v1/completions", {"prompt": "x" * 60_000}, 413),
    ("/v1/chat/completions", {"messages": [{"content": "x"}]}, 400),
    ("/v1/chat/completions", {"messages": [{"role": "assistant", "tool_calls": [1]}]}, 400),
    ("/v1/chat/completions", {"messages": HI, "tool_choice": "required"}, 400),
    (
        "/v1/chat/completions",
        {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
        400,
    ),
    ("/v1/embeddings", {"input": ""}, 400),
    ("/v1/nothing", {}, 404),
]


@pytest.mark.parametrize(("path", "body", "status"), MALFORMED, ids=range(len(MALFORMED)))
def test_errors_have_openais_shape(server, path, body, status):
    found, content = server.ask(path, body)
    assert (found, list(content["error"])) == (status, ["message", "type", "param", "code"])


def test_the_key_is_required(server):
    assert [server.ask("/v1/models", key=key)[0] for key in ("wrong", "é", KEY)] == [401, 401, 200]


def test_a_full_queue_refuses_and_a_disconnect_frees_a_place(talker_path):
    with serving(talker_path, "--parallel", 1, "--queue", 1, "-c", 900_000) as server:
        clients = [server.begin(FOR_EVER | {"stream": stream}) for stream in (True, False)]
        server.wait_until_busy_with(2)
        assert server.ask("/v1/completions", {"prompt": "x"})[0] == 429
        for connection in clients:
            connection.close()
        server.wait_until_busy_with(0)
        assert server.ask("/v1/completions", {"prompt": "x"})[0] == 200


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_sigterm_lets_a_running_request_finish(talker_path):
    with (
        serving(talker_path, "-c", 9000) as server,
        server.begin(FOR_EVER | {"max_tokens": 6000, "stream": True}) as connection,
    ):
        received = connection.recv(100)
        server.process.send_signal(signal.SIGTERM)
        received += connection.makefile("rb").read()
        assert (b'"finish_reason": "length"' in received, b"[DONE]" in received, server.process.wait(60)) == (
            True,
            True,
            0,
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_crowd_changes_no_answer_and_memory_levels_off(server, model):
    prompts = [[n % 250] * (1 + 7 * n) for n in range(40)]
    alone = [model.generate(prompt, seed=3, max_tokens=20).text for prompt in prompts]

    def visit(seed):
        choose = random.Random(seed)
        index, luck = choose.randrange(40), choose.random()
        if luck < 0.15:
            server.begin(FOR_EVER | {"stream": luck < 0.07}).close()
            return "left"
        path, body, expected = (
            choose.choice(MALFORMED)
            if luck < 0.35
            else ("/v1/completions", {"prompt": prompts[index], "seed": 3, "max_tokens": 20}, 200)
        )
        status, content = server.ask(path, body)
        assert status in (expected, 429)
        assert status != 200 or content["choices"][0]["text"] == alone[index]
        return status

    resident = []
    with ThreadPoolExecutor(32) as clients:
        for wave in range(2):
            assert list(clients.map(visit, range(500 * wave, 500 * (wave + 1)))).count(200) > 20
            server.wait_until_busy_with(0)
            resident.append(int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]))
    assert resident[1] < 1.2 * resident[0]
