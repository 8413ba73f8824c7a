"""Chat completions and responses, through OpenAI's own client."""

import json
from typing import Literal

import openai
import pytest
from openai.types.responses import Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from support.formats import ANSWER, ARGUMENTS, CALL, CALLING
from support.replies import HI, WEATHER
from support.serving import KEY

from qcandle.server import stored

FLAT_WEATHER = {"type": "function", **WEATHER["function"]}


class Verdict(BaseModel):
    verdict: Literal["yes", "no"]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.address}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def chat(client, is_streamed, **request):
    if not is_streamed:
        return client.chat.completions.create(model="m", **request).choices[0]
    with client.chat.completions.stream(model="m", **request) as stream:
        stream.until_done()
        return stream.current_completion_snapshot.choices[0]


def respond(client, is_streamed, **request):
    if not is_streamed:
        return Response.model_validate(client.responses.create(model="m", **request).to_dict())
    with client.responses.stream(model="m", **request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    return response


both_ways = pytest.mark.parametrize("is_streamed", [False, True])


@both_ways
def test_reasoning_is_apart_unless_the_old_way_is_asked_for(server, client, is_streamed):
    server.will_say(ANSWER, ANSWER)
    message = chat(client, is_streamed, messages=HI).message
    assert (message.reasoning_content, message.content) == ("Maybe 5? No.", "4")
    message = chat(client, is_streamed, messages=HI, extra_body={"reasoning_format": "none"}).message
    assert (message.content, "reasoning_content" in message.to_dict()) == (ANSWER, False)


@both_ways
def test_a_round_of_calls_in_a_chat(server, client, is_streamed):
    server.will_say(f"{CALLING}\n{CALL}", ANSWER)
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    choice = chat(client, is_streamed, messages=HI, tools=tools)
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [("weather", ARGUMENTS)] * 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in calls]
    assert chat(client, is_streamed, messages=[*HI, choice.message, *results], tools=tools).message.content == "4"
    assert f"<think>\nI should look.\n</think>\n\nOne moment.{CALL}" in server.prompts[-1]


def test_arguments_stream_and_calls_can_be_limited_to_one(server, client):
    server.will_say(f"{CALLING}\n{CALL}")
    chunks = client.chat.completions.create(
        model="m", messages=HI, tools=[WEATHER], parallel_tool_calls=False, stream=True
    )
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert ({call.index for call in calls}, len(calls) > 5) == ({0}, True)


def test_a_call_that_is_cut_off_is_only_text(server, client):
    server.will_say(CALLING)
    choice = chat(client, False, messages=HI, tools=[WEATHER], max_tokens=CALLING.index("Paulo"))
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.startswith("One moment.\n\n<tool_call>")


def test_a_parsed_answer_follows_its_thought(server, client):
    server.will_say(ANSWER, ANSWER)
    message = client.chat.completions.parse(model="m", messages=HI, response_format=Verdict).choices[0].message
    assert (message.reasoning_content, type(message.parsed)) == ("Maybe 5? No.", Verdict)
    assert isinstance(client.responses.parse(model="m", input="hi", text_format=Verdict).output_parsed, Verdict)


@both_ways
def test_a_response_with_reasoning(server, client, is_streamed):
    server.will_say(ANSWER)
    response = respond(client, is_streamed, input="hi", instructions="Be brief.", reasoning={"effort": "low"})
    thought, _ = response.output
    assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Maybe 5? No.", "4")
    assert server.prompts[-1].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nhi")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    server.will_say("1234")
    response = respond(client, is_streamed, input="hi", reasoning={"effort": "none"}, max_output_tokens=3)
    assert (response.output_text, response.incomplete_details.reason) == ("123", "max_output_tokens")


@both_ways
@pytest.mark.parametrize("history", ["items", "previous", "references"])
def test_a_round_of_calls_in_responses(server, client, is_streamed, history):
    server.will_say(CALLING, ANSWER)
    first = respond(client, is_streamed, input=HI, tools=[FLAT_WEATHER])
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    call = first.output[-1]
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    request = {
        "items": {"input": [*HI, *(item.model_dump(warnings=False) for item in first.output), result]},
        "previous": {"input": [result], "previous_response_id": first.id},
        "references": {"input": [*HI, *({"type": "item_reference", "id": item.id} for item in first.output), result]},
    }[history]
    assert respond(client, is_streamed, tools=[FLAT_WEATHER], **request).output_text == "4"
    turns = f"hi<|im_end|>\n<|im_start|>assistant\n<think>\nI should look.\n</think>\n\nOne moment.{CALL}<|im_end|>\n"
    assert f"{turns}<|im_start|>tool\nrain" in server.prompts[-1]


def test_a_response_that_is_not_stored_cannot_be_continued(client):
    first = client.responses.create(model="m", input="hi", max_output_tokens=1, store=False)
    with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
        client.responses.create(model="m", input="more", previous_response_id=first.id)


@pytest.mark.parametrize(
    ("request_", "saying"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"background": True}, "background is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "must be text"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' cannot be read"),
        ({"input": []}, "input is empty"),
    ],
)
def test_what_responses_cannot_honour_is_refused(client, request_, saying):
    with pytest.raises(openai.BadRequestError, match=saying):
        client.responses.create(model="m", **{"input": "hi"} | request_)


def test_a_function_in_a_namespace(server, client):
    server.will_say(CALLING)
    call = respond(
        client,
        False,
        input="hi",
        tools=[{"type": "namespace", "name": "sky", "description": "", "tools": [FLAT_WEATHER]}],
    ).output[-1]
    assert (call.namespace, call.name) == ("sky", "weather")


def test_the_oldest_stored_responses_go(monkeypatch):
    monkeypatch.setattr(stored, "MOST_BYTES", 50)
    store = stored.Store()
    for key in "abc":
        store.add(key, [{"content": key * 9}])
    assert store.items("c") == [{"content": "c" * 9}]
    with pytest.raises(HTTPException):
        store.items("a")
