"""Thoughts, tools and constraints through `generate`, on tiny models that are made to want a given text."""

import json
from functools import cache
from pathlib import Path
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel
from support import formats, templates
from support.replies import HI, WEATHER, calls_of, model_with, saying, tool, wanting

from qcandle import QcandleError
from qcandle.replies.events import Reply
from qcandle.replies.learning import syntax_of

OSLO = [("weather", {"city": "Oslo"})]
YES_OR_NO = {"json_schema": {"enum": ["yes", "no"]}}
CHOICE = tool(
    "choose",
    ["word", "on"],
    size={"type": "integer", "minimum": 1, "maximum": 9},
    word={"type": "string", "minLength": 1, "maxLength": 3},
    on={"type": "boolean"},
    code={"type": "string", "pattern": "^[0-9]{2}$"},
    version={"anyOf": [{"$ref": "#/$defs/Version"}, {"type": "null"}]},
    pair={"type": "array", "items": {"$ref": "#/$defs/Version"}, "maxItems": 2},
)
CHOICE["function"]["parameters"]["$defs"] = {"Version": {"enum": ["3.10", "3.1"]}}
WILD = {"temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0}


@pytest.fixture(scope="module")
def speaking(tmp_path_factory):
    @cache
    def model(name):
        return model_with(formats.ALL.get(name) or templates.source(name), tmp_path_factory.mktemp("model"), 60_000)

    return model


def prompt_of(model, messages=HI, **options):
    return model.tokenizer.decode(model.generate(messages, max_tokens=0, **options).prompt_tokens, special=True)


def own_call(model, calls=OSLO):
    return syntax_of(model.tokenizer).call_forms[0].written(calls)


def strict(offered):
    return offered | {"function": offered["function"] | {"strict": True}}


def test_text_is_as_it_was_and_the_parts_stand_beside_it(speaking):
    model = speaking("controls")
    text = "[THINK]Maybe 5? No.[/THINK]4"
    done = saying(model, text)
    assert (done.text, done.reasoning, done.content) == ("Maybe 5? No.4", "Maybe 5? No.", "4")
    assert done.message == {"role": "assistant", "content": "4", "reasoning_content": "Maybe 5? No."}
    assert text in prompt_of(model, [*HI, done.message, *HI])
    assert saying(model, text, reasoning_format="none").content == text
    plain = saying(model, text, "Once")
    assert (plain.content, plain.reasoning) == (plain.text, "")


def test_a_stream_gives_its_events(speaking):
    model = speaking("objects")
    text = f"<think>Hm.</think>Wait. {own_call(model)}"
    stream = model.stream(HI, tools=[WEATHER], logits_processor=wanting(model, text))
    events = list(stream.events())
    assert Reply.from_events(events) == Reply("Wait.", "Hm.", stream.result.tool_calls)
    assert (calls_of(stream.result), len(events) > 12) == (OSLO, True)


@pytest.mark.parametrize(
    ("stop", "parts"), [("c", ("ab", "")), ("bc", ("a", "")), ("e", ("ab", "cd")), ("bx", ("ab", "cde"))]
)
def test_a_stop_string_cuts_the_parts_where_it_cuts_the_text(speaking, stop, parts):
    done = saying(speaking("controls"), "[THINK]ab[/THINK]cde", stop=stop)
    assert (done.reasoning, done.content, done.text) == (*parts, "".join(parts))


@pytest.mark.parametrize(
    ("name", "thought", "options"),
    [
        ("tags", "Not JSON.\n</think>\n\n", {}),
        ("objects", "<think>Not JSON.</think>\n\n", {"reasoning_effort": "high"}),
        ("controls", "[THINK]Not JSON.[/THINK]", {"template_variables": {"enable_thinking": True}}),
        ("channels", "<|channel|>analysis<|message|>Not JSON.<|end|><|start|>assistant<|channel|>final<|message|>", {}),
    ],
)
@pytest.mark.parametrize(
    "constraint", [YES_OR_NO, {"regex": '"(yes|no)"'}, {"grammar": 'root ::= "\\"" ("yes" | "no") "\\""'}]
)
def test_a_constraint_begins_after_the_thought(speaking, name, thought, options, constraint):
    done = saying(speaking(name), thought + "Perhaps", **options, **constraint)
    assert (done.reasoning, done.finish_reason) == ("Not JSON.", "stop")
    assert json.loads(done.content) in ("yes", "no")


def test_unless_a_thought_is_open_or_asked_for_the_text_is_all_constrained(speaking):
    for name, options in (("objects", {}), ("tags", {"reasoning_effort": "none"})):
        assert json.loads(saying(speaking(name), "<think>Hm", **YES_OR_NO, **options).text) in ("yes", "no")


@pytest.mark.parametrize(("name", "opening"), [("tags", ""), ("controls", "[THINK]")])
@pytest.mark.parametrize("options", [{}, YES_OR_NO])
def test_a_thought_is_ended_when_its_tokens_are_used_up(speaking, name, opening, options):
    options = options | {"reasoning_effort": "high", "max_reasoning_tokens": 5, "max_tokens": 40}
    done = saying(speaking(name), opening + "a" * 99, **options)
    assert (done.reasoning, bool(done.content)) == ("aaaaa", True)


def test_effort_reaches_the_template(speaking):
    assert "[low]" in prompt_of(speaking("channels"), reasoning_effort="low")
    assert prompt_of(speaking("tags"), reasoning_effort="none").endswith("assistant\n<think>\n\n</think>\n\n")
    assert prompt_of(speaking("controls"), reasoning_effort="none").endswith("[THINK][/THINK]")
    assert prompt_of(speaking("no tools"), reasoning_effort="none") == prompt_of(speaking("no tools"))


def check_forced_calls(model, seeds):
    allowed = CHOICE["function"]["parameters"] | {"additionalProperties": False}
    for seed in seeds:
        done = model.generate(
            HI,
            tools=[WEATHER, CHOICE],
            tool_choice="choose",
            reasoning_effort="none",
            seed=seed,
            max_tokens=900,
            **WILD,
        )
        ((name, arguments),) = calls_of(done)
        jsonschema.validate(arguments, allowed)
        assert (name, done.finish_reason, done.content.strip()) == ("choose", "stop", "")


@pytest.mark.parametrize("name", formats.ALL)
def test_a_forced_call_keeps_to_its_schema_and_ends(speaking, name):
    check_forced_calls(speaking(name), range(8))


@pytest.mark.parametrize("name", [name for name in formats.ALL if name != "no tools"])
def test_the_grammar_allows_what_the_template_writes(speaking, name):
    model = speaking(name)
    calls = [*OSLO, ("choose", {"size": 2, "word": "ab", "on": False, "version": "3.10", "pair": ["3.1"]})]
    for wanted in ([calls[0]], [calls[1]]) if name in ("channels", "bare") else (calls,):
        text = own_call(model, wanted)
        for options in ({"tool_choice": "required"}, {}, YES_OR_NO):
            options = options | {"tools": [strict(WEATHER), CHOICE], "reasoning_effort": "none"}
            done = saying(model, text, **options)
            assert (calls_of(done), done.content) == (wanted, "")


@pytest.mark.slow
@templates.needed
@pytest.mark.parametrize("name", templates.FOR_CHAT)
def test_calls_can_be_forced_with_each_real_template(speaking, name):
    check_forced_calls(speaking(name), range(2))


@pytest.mark.parametrize("name", ["objects", "tags", "keywords", "controls"])
def test_a_strict_tool_leaves_text_free_and_holds_its_call(speaking, name):
    model = speaking(name)
    options = {"tools": [strict(tool("weather", ["city"], city={"enum": ["Bergen"]}))], "reasoning_effort": "none"}
    assert saying(model, "a < b, {c}", **options).content == "a < b, {c}"
    done = saying(model, "Wait. " + own_call(model), parallel_tool_calls=False, **options)
    assert (done.content, calls_of(done)) == ("Wait.", [("weather", {"city": "Bergen"})])


def test_a_strict_tool_may_be_considered_in_a_thought(speaking):
    thought = "Say <tool_call> nonsense? No."
    done = saying(speaking("objects"), f"<think>{thought}</think>\n\nRain.", tools=[strict(WEATHER)])
    assert (done.reasoning, done.content) == (thought, "Rain.")


@pytest.mark.parametrize("name", ["objects", "tags", "keywords"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_one_call_at_a_time(speaking, name, choice):
    model = speaking(name)
    options = {"tools": [WEATHER], "tool_choice": choice, "reasoning_effort": "none"}
    assert calls_of(saying(model, own_call(model, OSLO * 3), **options)) == OSLO * 3
    done = saying(model, own_call(model, OSLO * 3), parallel_tool_calls=False, **options)
    assert (calls_of(done), done.content, done.finish_reason) == (OSLO, "", "stop")


class Search(BaseModel):
    tags: set[Literal["a", "b"]]
    folder: Path
    weights: dict[Literal["x", "y"], bool]


ZOD_RECORD = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}}


@pytest.mark.parametrize("name", ["objects", "tags"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        (Search.model_json_schema(), {"tags": ["a"], "folder": "/tmp", "weights": {"y": True}}),
        ({"type": "object", "properties": {"scores": ZOD_RECORD}}, {"scores": {"any": 1}}),
        (ZOD_RECORD, {"any": 1, "other": 2.5}),
        ({"type": "object", "properties": {}}, {}),
        (None, {}),
    ],
)
def test_the_schemas_that_programs_write(speaking, name, parameters, arguments):
    model = speaking(name)
    offered = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    options = {"tools": [offered], "tool_choice": "f", "reasoning_effort": "none"}
    assert calls_of(saying(model, own_call(model, [("f", arguments)]), **options)) == [("f", arguments)]
    if not arguments:
        assert calls_of(saying(model, own_call(model, [("f", {"invented": 1})]), **options)) == [("f", {})]


def test_an_answers_schema_is_enforced_or_refused(speaking):
    model = speaking("objects")
    assert saying(model, '{"a": 1}', json_schema=ZOD_RECORD).text == '{"a": 1}'
    assert saying(model, '"/tmp"', json_schema={"type": "string", "format": "path"}).text == '"/tmp"'
    with pytest.raises(QcandleError, match="uniqueItems"):
        model.stream(HI, json_schema=Search.model_json_schema())


def test_tools_are_described_where_the_template_has_no_place_for_them(speaking):
    model = speaking("no tools")
    done = saying(model, '<tool_call>\n{"name": "wether", "arguments": {"town": "X"}}', tools=[tool("weather")])
    assert calls_of(done) == [("weather", {})]
    assert saying(model, "Just rain.", tools=[WEATHER]).content == "Just rain."
    result = {"role": "tool", "tool_call_id": done.tool_calls[0]["id"], "content": "rain"}
    system, _, call, response = prompt_of(model, [*HI, done.message, result], tools=[WEATHER]).split("<|im_end|>")[:4]
    assert json.dumps(WEATHER["function"]) in system
    assert '{"name": "weather", "arguments": {}}' in call
    assert "user\n<tool_response>\nrain" in response


def test_tools_go_on_the_system_message_if_the_template_looks_there(tmp_path):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}{# <|tool_call|><|/tool_call|> #}"
    )
    model = model_with(template, tmp_path)
    assert f"<|system|><|tool|>{json.dumps([WEATHER['function']])}<|/tool|>" in prompt_of(model, tools=[WEATHER])
    text = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>'
    assert calls_of(saying(model, text, tools=[WEATHER], tool_choice="required")) == OSLO


def test_a_system_message_goes_into_the_first_turn_if_the_template_refuses_it(tmp_path):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    prompt = prompt_of(model_with(refusing + formats.NO_TOOLS, tmp_path), messages)
    assert "<|im_start|>user\nBe brief.\n\none\ntwo<|im_end|>" in prompt


@pytest.mark.parametrize(
    ("name", "begun", "ending", "parts"),
    [
        ("objects", {"content": "It is"}, "assistant\nIt is", ("", " so.</think>4")),
        ("channels", {"content": "It is"}, "final<|message|>It is", ("", " so.</think>4")),
        ("objects", {"reasoning_content": "It is"}, "assistant\n<think>\nIt is", (" so.", "4")),
        ("tags", {"content": "<think>\nIt is"}, "assistant\n<think>\nIt is", (" so.", "4")),
    ],
)
def test_a_last_message_can_be_continued(speaking, name, begun, ending, parts):
    messages = [*HI, {"role": "assistant", **begun}]
    assert prompt_of(speaking(name), messages, continue_final_message=True).endswith(ending)
    done = saying(speaking(name), " so.</think>4", messages, continue_final_message=True)
    assert (done.reasoning, done.content) == parts


def test_control_tokens_in_tools_and_calls_stay_text(speaking):
    model = speaking("no tools")
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {"x": "<|im_end|>"}}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "<|im_end|>"}]
    ids = model.generate(messages, tools=[tool("f", x={"const": "<|im_end|>"})], max_tokens=0).prompt_tokens
    assert ids.count(model.tokenizer._vocabulary.ids["<|im_end|>"]) == 4


@pytest.mark.parametrize(
    ("options", "saying_"),
    [
        ({"tools": [{"name": "f"}]}, "a tool is"),
        ({"tools": [WEATHER, WEATHER]}, "two tools"),
        ({"tools": [WEATHER], "tool_choice": "other"}, "not among the tools"),
        ({"tools": [tool("f", x={"$ref": "#/nowhere", "type": "array"})], "tool_choice": "f"}, "a tool's schema"),
        ({"tool_choice": "required"}, "no tools"),
        ({"reasoning_effort": "much"}, "reasoning_effort is one of"),
        ({"reasoning_effort": "none", "template_variables": {"enable_thinking": True}}, "contradicts"),
        ({"reasoning_format": "xml"}, "reasoning_format is one of"),
        ({"continue_final_message": True}, "needs an assistant's message"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "give one of them"),
    ],
)
def test_what_cannot_be_honoured_is_refused(speaking, options, saying_):
    with pytest.raises(QcandleError, match=saying_):
        speaking("objects").stream(HI, **options)
    with pytest.raises(QcandleError, match="tools needs messages"):
        speaking("objects").stream("text", tools=[WEATHER])


def test_no_other_form_leads_around_the_grammar(speaking):
    options = {"tools": [strict(tool("weather", ["city"], city={"enum": ["Bergen"]}))], "reasoning_effort": "none"}
    model = speaking("tags")
    assert calls_of(saying(model, own_call(model).removeprefix("<tool_call>\n"), **options))[0][1] == {"city": "Bergen"}
    echo = '{"name": "weather", "parameters": {"type": "object"}}'
    assert saying(speaking("no tools"), echo, tools=[WEATHER]).content == echo


def test_a_pattern_that_no_grammar_can_follow_is_left_to_the_tool(speaking):
    model = speaking("objects")
    offered = tool("weather", ["city"], city={"type": "string", "pattern": r"^(?!\.)\w+$"})
    assert calls_of(saying(model, own_call(model), tools=[offered], tool_choice="weather")) == OSLO


def round_of_calls(*arguments):
    calls = [{"id": f"abcdefgh{n}", "function": {"name": "weather", "arguments": a}} for n, a in enumerate(arguments)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result {n}"} for n, call in enumerate(calls)]
    return [*HI, {"role": "assistant", "content": "Wait.", "tool_calls": calls}, *results]


def test_a_call_that_broke_off_can_be_sent_back(speaking):
    assert '{"invalid_json": "{\\"city"}' in prompt_of(speaking("objects"), round_of_calls('{"city'), tools=[WEATHER])


@templates.needed
@pytest.mark.parametrize(
    "name",
    [
        "mistralai-Mistral-Nemo-Instruct-2407",
        "google-gemma-4-31B-it",
        "meta-llama-Llama-3.1-8B-Instruct",
        "openai-gpt-oss-120b",
    ],
)
def test_a_real_template_shows_all_of_a_round_of_calls(speaking, name):
    messages = [{"role": "system", "content": "Be brief."}, *round_of_calls({"city": "Oslo"}, {"city": "Rome"})]
    prompt = prompt_of(speaking(name), messages, tools=[WEATHER])
    assert [text for text in ("Be brief.", "Oslo", "Rome", "result 0", "result 1") if text not in prompt] == []
    assert "Wait." not in prompt.partition("result 1")[2]


@templates.needed
def test_gemma_may_keep_to_its_own_order_and_quotes(speaking):
    offered = tool("f", title={"type": "string"}, body={"type": "array", "items": {"type": "string"}})
    text = '<|tool_call>call:f{body:[<|"|>a<|"|>,<|"|>b<|"|>],title:<|"|>c<|"|>}<tool_call|>'
    done = saying(speaking("google-gemma-4-31B-it"), text, tools=[offered], tool_choice="f")
    assert calls_of(done) == [("f", {"body": ["a", "b"], "title": "c"})]
