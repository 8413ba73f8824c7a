"""Messages, through Anthropic's own client."""

import pytest
from support.formats import ANSWER, ARGUMENTS, CALL, CALLING
from support.packages import imported
from support.replies import HI, WEATHER
from support.serving import KEY

TOOL = {"name": "weather", "description": "Does it.", "input_schema": WEATHER["function"]["parameters"]}
NO_THINKING = {"thinking": {"type": "disabled"}}


@pytest.fixture
def anthropic():
    return imported("anthropic")


@pytest.fixture
def client(server, anthropic):
    with anthropic.Anthropic(base_url=server.address, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def asking(**fields):
        fields = {"model": "m", "max_tokens": 999, "messages": HI} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return asking


def test_thinking_and_text(server, client, ask):
    server.will_say(ANSWER)
    system = [
        {"type": "text", "text": "Be", "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": "brief."},
    ]
    system.insert(0, {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=a5145;"})
    message = ask(system=system)
    thought, text = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Maybe 5? No.", "4", "end_turn")
    assert server.prompts[-1].startswith("<|im_start|>system\nBe\nbrief.<|im_end|>")
    counted = client.messages.count_tokens(model="m", messages=HI, system=system).input_tokens
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted


def test_a_budget_ends_the_thought(server, ask):
    server.will_say("a" * 99)
    thought, _ = ask(thinking={"type": "enabled", "budget_tokens": 4}, max_tokens=30).content
    assert thought.thinking == "aaaa"


def test_a_round_of_calls(server, ask):
    server.will_say(CALLING, ANSWER)
    first = ask(tools=[TOOL])
    assert ([block.type for block in first.content], first.stop_reason) == (
        ["thinking", "text", "tool_use"],
        "tool_use",
    )
    call = first.content[-1]
    assert (call.name, call.input) == ("weather", ARGUMENTS)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "none", "is_error": True}]
    history = [*HI, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [*results, {"type": "text", "text": "So?"}]})
    assert ask(tools=[TOOL], messages=history).content[-1].text == "4"
    ending = f"I should look.\n</think>\n\nOne moment.{CALL}<|im_end|>\n<|im_start|>tool\nError:\nnone<|im_end|>\n"
    assert f"{ending}<|im_start|>user\nSo?" in server.prompts[-1]


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "now"}]
)
def test_a_forced_call(server, ask, choice):
    server.will_say("No, thanks.")
    (call,) = ask(
        tools=[{"name": "now", "input_schema": {"type": "object"}}], tool_choice=choice, **NO_THINKING
    ).content
    assert (call.name, call.input) == ("now", {})


def test_each_reason_to_stop(server, ask):
    server.will_say("one, two", "one, two")
    message = ask(stop_sequences=["x", ", t"], **NO_THINKING)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one", "stop_sequence", ", t")
    message = ask(max_tokens=2, **NO_THINKING)
    assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == ("on", "max_tokens", 2)


def test_a_last_answer_is_continued(server, ask):
    server.will_say(" 4.")
    assert ask(messages=[*HI, {"role": "assistant", "content": "It is"}]).content[0].text == " 4."
    assert server.prompts[-1].endswith("assistant\nIt is")


def test_a_schema(server, ask):
    server.will_say(ANSWER)
    schema = {"type": "json_schema", "schema": {"const": [1]}}
    assert ask(output_config={"format": schema}).content[-1].text == "[1]"


def test_errors_have_anthropics_shape(anthropic, client, ask):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    long = [{"role": "user", "content": "x" * 30_000}]
    for fields, saying in (
        ({"messages": [{"role": "user", "content": [image]}]}, "'image' cannot be read"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"messages": long}, "prompt is too long"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=saying) as caught:
            ask(**fields)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert client.messages.count_tokens(model="m", messages=long).input_tokens > 30_000
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert [model.id for model in client.models.list()] == ["talker"]
