"""One request neither ends the server nor keeps another waiting."""

import asyncio
import json
import threading

import pytest
from pydantic import ValidationError
from support import talker
from support.schemas import chain
from support.serving import FOR_EVER, serving

from qcandle import QcandleError, Tokenizer
from qcandle.server.engine import Client, Engine, Job
from qcandle.server.routes.completions import CompletionBody


@pytest.fixture(scope="module")
def server(talker_path):
    with serving(talker_path, "--parallel", 2, "-c", 900_000) as running:
        yield running


def keeping_to(schema):
    return {"prompt": "x", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def calling_with(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


REFUSED = {
    "2000 different $refs": keeping_to(chain(3000)),
    "cannot be used": keeping_to({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}) | {"n": 256},
    "100 deep": calling_with("[" * 600 + "]" * 600),
    "characters '[{:'": {"prompt": [[]] * 300_000},
    "characters ','": {"prompt": [1] * 2_100_000},
    "300000: Input should be a valid integer": {"prompt": [1] * 300_000 + ["x"]},
    "4096": {"prompt": "x", "stop": "x" * 5000},
}


@pytest.mark.parametrize("saying", REFUSED)
def test_too_much_is_refused_by_name(server, saying):
    body = REFUSED[saying]
    status, content = server.ask("/v1/chat/completions" if "messages" in body else "/v1/completions", body)
    assert status in (400, 413)
    assert saying in content["error"]["message"]
    assert server.ask("/v1/completions", {"prompt": "x"})[0] == 200


def test_endless_choices_leave_room_for_another_request(server):
    with server.begin(FOR_EVER | {"n": 256, "stream": True}) as connection:
        while b"data:" not in connection.recv(4096):
            pass
        assert server.ask("/v1/completions", {"prompt": "x"})[0] == 200


def test_choices_that_share_a_schema_are_those_made_alone(server, model):
    schema = {"type": "string", "pattern": "^[a-z]{6}$"}
    found = server.ask("/v1/completions", keeping_to(schema) | {"n": 4, "seed": -2, "max_tokens": -1})[1]
    alone = [model.generate("x", json_schema=schema, seed=seed).text for seed in (-2, -3, -4, -5)]
    assert [choice["text"] for choice in found["choices"]] == alone


def test_a_long_list_gets_one_error_for_each_of_its_possible_types():
    with pytest.raises(ValidationError) as caught:
        CompletionBody.model_validate_json(json.dumps({"prompt": [1] * 1000 + ["x"], "logit_bias": {"a": 1, "b": 1}}))
    assert caught.value.error_count() == 4 + 1


@pytest.mark.parametrize("as_message", [False, True])
def test_a_text_far_too_long_is_not_all_tokenized(model, monkeypatch, as_message):
    seen = []
    encode = Tokenizer._encode
    monkeypatch.setattr(
        Tokenizer, "_encode", lambda self, text, *rest: seen.append(len(text)) or encode(self, text, *rest)
    )
    text = "some words " * 300_000
    with pytest.raises(QcandleError, match=f"more than .* tokens, but the context holds {talker.CONTEXT_LENGTH}"):
        model.generate([{"role": "user", "content": text}] if as_message else text)
    assert sum(seen) < 100_000


@pytest.mark.parametrize("slow", ["schema", "iterator"])
def test_slow_work_delays_only_its_own_client(model, slow):
    released = threading.Event()

    def get_stuck_after_a_token(constraint):
        advance, prepare = constraint.advance, constraint.prepare

        def advance_and_stick(token):
            advance(token)
            constraint.prepare = lambda: released.wait(60) and prepare()

        constraint.advance = advance_and_stick

    async def items(job):
        return [item async for item in job]

    async def both():
        engine = Engine(model.context, 2)
        if slow == "schema":
            stuck = Job(model._request("x", {"json_schema": {"const": 1234}}))
            get_stuck_after_a_token(stuck.constraint)
        else:
            stuck = Job(released.wait(60) for _ in range(2))
        other = Job(model._request("x", {"max_tokens": 9, "logit_bias": {talker.END: -100}}))
        engine.submit(stuck, Client())
        engine.submit(other, Client())
        assert len(await asyncio.wait_for(items(other), 50)) == 9
        released.set()
        return await items(stuck)

    found = asyncio.run(both())
    assert ("".join(step.text for step in found) == "1234") if slow == "schema" else (found == [True, True])
