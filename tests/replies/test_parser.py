import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import formats, templates
from support.replies import WEATHER, feed, parsed, parser_for, tool

from qcandle import Tokenizer
from qcandle.replies.events import CallArguments, CallEnd, CallStart, Content, Reasoning
from qcandle.replies.learning import syntax_of

OSLO = [("weather", {"city": "Oslo"})]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
OWN_FORMS = [name for name in formats.ALL if name != "no tools"]


@cache
def tokenizer(name):
    return Tokenizer(templates.vocabulary(formats.ALL[name]))


def tagged(name, **arguments):
    fields = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{fields}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "stage", "text"),
    [
        ("objects", "start", "<think>\nMaybe 5? No.\n</think>\n\n4"),
        ("objects", "start", "\n<think>Maybe 5? No.</think> 4"),
        ("no tools", "start", "<think>Maybe 5? No.</think>4"),
        ("tags", "thought", "Maybe 5? No.\n</think>\n\n4"),
        ("controls", "start", "[THINK]Maybe 5? No.[/THINK]4"),
        (
            "channels",
            "start",
            "<|channel|>analysis<|message|>Maybe 5? No.<|end|><|start|>assistant<|channel|>final<|message|>4",
        ),
    ],
)
def test_a_thought_is_set_apart_or_left_where_it_is(name, stage, text):
    assert parsed(tokenizer(name), text, stage=stage) == ("Maybe 5? No.", "4", [])
    assert parsed(tokenizer(name), text, stage=stage, verbatim=True) == ("", text, [])


def test_content_keeps_its_indentation_and_its_own_tags():
    text = "    x = '<think>'  # or </think>\n"
    assert parsed(tokenizer("objects"), f"<think>a</think>\n\n{text}", [WEATHER]) == ("a", text, [])


def test_a_mark_that_is_spelled_out_is_not_its_control_token():
    parser = parser_for(tokenizer("controls"), [WEATHER])
    parser.add(text := '[THINK]a[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}')
    parser.finish()
    assert {type(event) for event in parser.events} == {Content}
    assert "".join(event.text for event in parser.events) == text


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>commentary json",
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather",
    ],
)
def test_each_order_of_a_harmony_header(header):
    text = f'<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{header}<|message|>{{"city":"Oslo"}}'
    assert parsed(tokenizer("channels"), text, [WEATHER]) == ("", "Wait.", OSLO)


@pytest.mark.parametrize(
    "call",
    [
        CALL,
        '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>',
        '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}',
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]',
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
        tagged("weather", city="Oslo"),
        tagged("weather", city="Oslo").removeprefix("<tool_call>\n"),
        "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>",
    ],
)
@pytest.mark.parametrize("name", ["objects", "bare"])
def test_each_familys_way_of_calling_is_known_with_any_template(name, call):
    assert parsed(tokenizer(name), f"Let {{me}} see. {call}\n{call}\n", [WEATHER]) == ("", "Let {me} see.", OSLO * 2)
    assert parsed(tokenizer(name), call, [tool("weath"), tool("weather2")]) == ("", call, [])
    assert parsed(tokenizer(name), call) == ("", call, [])


@pytest.mark.parametrize("around", ["{}", "```json\n{}\n```\n"])
def test_bare_json_is_a_call_only_if_it_is_the_whole_reply(around):
    call = around.format('{"name": "weather", "arguments": {"city": "Oslo"}}')
    assert parsed(tokenizer("objects"), call, [WEATHER]) == ("", "", OSLO)
    for text in (f"You would write {call}", f"{call} is how.", around.format('{"name": "weather"}')):
        assert parsed(tokenizer("objects"), text, [WEATHER]) == ("", text, [])


def test_a_call_in_a_thought_is_only_considered():
    assert parsed(tokenizer("objects"), f"<think>Say {CALL}? No.</think>Rain.", [WEATHER]) == (
        f"Say {CALL}? No.",
        "Rain.",
        [],
    )
    assert parsed(tokenizer("tags"), CALL, [WEATHER], "thought") == (CALL, "", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "true", True),
        ({"type": "string"}, "False", "False"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n  two lines\n", "\n  two lines\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "90210", "90210"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", 5),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3.5", 3.5),
        ({"$ref": "#/$defs/Version"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/Version"}]}, "3.11", "3.11"),
        ({"anyOf": [{"$ref": "#/$defs/Version"}, {"type": "null"}]}, "3.11", "3.11"),
        ({"$ref": "#/$defs/Loop"}, "[1]", [1]),
        ({"type": "array"}, "[True, None, {'a': 'it\\'s'}]", [True, None, {"a": "it's"}]),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": 7, "anyOf": "x", "properties": []}, "word", "word"),
    ],
)
def test_a_tagged_argument_is_typed_by_its_schema(schema, text, value):
    offered = tool("f", x=schema)
    offered["function"]["parameters"]["$defs"] = {
        "Version": {"enum": ["3.10", "3.11"]},
        "Loop": {"$ref": "#/$defs/Loop"},
    }
    ((_, arguments),) = parsed(tokenizer("tags"), tagged("f", x=text), [offered])[2]
    assert json.dumps(arguments) == json.dumps({"x": value})


@pytest.mark.parametrize(
    "value",
    [
        "a </parameter> b",
        "</function>",
        "</tool_call>",
        "x\n</parameter>",
        f"Write:\n{tagged('weather', city='X')}\nOK?",
    ],
)
def test_an_argument_may_hold_its_own_closing_tags(value):
    expected = [("weather", {"city": value, "days": 2}), *OSLO]
    text = tagged("weather", city=value, days=2) + "\n" + tagged("weather", city="Oslo")
    assert parsed(tokenizer("tags"), text, [WEATHER]) == ("", "", expected)
    text = syntax_of(tokenizer("objects")).call_forms[0].written(expected)
    assert parsed(tokenizer("objects"), text, [WEATHER]) == ("", "", expected)


def test_a_python_call_may_hold_the_words_of_json():
    text = "<|tool_call_start|>[f(x={\"on\": false, 'off': None}, y=(1, -2.5e3), z='''a'b''')]<|tool_call_end|>Done."
    arguments = {"x": {"on": False, "off": None}, "y": [1, -2500.0], "z": "a'b"}
    assert parsed(tokenizer("keywords"), text, [tool("f")]) == ("", "Done.", [("f", arguments)])


@pytest.mark.parametrize("name", OWN_FORMS)
def test_a_call_that_is_cut_off_is_not_made(name):
    text = syntax_of(tokenizer(name)).call_forms[0].written([("weather", {"city": "Oslo", "days": 31})])
    for end in ("Os", "days", "3"):
        reasoning, content, calls = parsed(tokenizer(name), text[: text.index(end) + len(end)], [WEATHER])
        assert (reasoning, content.endswith(end), calls) == ("", True, [])


@pytest.mark.parametrize("name", OWN_FORMS)
def test_content_and_arguments_come_as_they_are_written(name):
    def so_far(text, kind):
        parser = feed(parser_for(tokenizer(name), [WEATHER]), tokenizer(name), text, 3)
        assert CallEnd(0) not in parser.events
        return "".join(event.text for event in parser.events if isinstance(event, kind))

    for prose in ('Use {"a": 1} or\n```json\n{"name": "weather"', '{"answer": 4', "```python\nprint"):
        assert so_far(prose, Content) == prose
    call = syntax_of(tokenizer(name)).call_forms[0].written([("weather", {"city": "Llanfairpwll"})])
    assert so_far(call.partition("pwll")[0], CallArguments).startswith('{"city": "Llanfai')


TEXTS = st.text(st.characters(codec="utf-8"), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize("name", OWN_FORMS)
@given(text=TEXTS, values=st.lists(VALUES, max_size=3), is_ascii=st.booleans())
def test_any_arguments_come_back(name, text, values, is_ascii):
    arguments = {"text": text, "values": values}
    written = syntax_of(tokenizer(name)).call_forms[0].written([("f", arguments)])
    written = written.replace(json.dumps(values, ensure_ascii=False), json.dumps(values, ensure_ascii=is_ascii))
    offered = tool("f", text={"type": "string"}, values={"type": "array"})
    assert parsed(tokenizer(name), written, [offered]) == ("", "", [("f", arguments)])


SCRAPS = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>", "<function=weather>", "</function>"),
    *(
        "<parameter=city>",
        "</parameter>",
        '{"name": "weather", "arguments": ',
        "{",
        "}",
        '"',
        "\\",
        "\\ud83d",
        "[",
        "]",
    ),
    *(
        "[TOOL_CALLS]",
        "[ARGS]",
        "<|tool_call_start|>",
        "weather",
        "(",
        ")",
        "city=",
        "1",
        ":",
        ",",
        " ",
        "\n",
        "```json",
    ),
    *("<|channel|>", "<|message|>", "<|end|>", "final", "analysis"),
]


@pytest.mark.parametrize("name", formats.ALL)
@given(scraps=st.lists(st.sampled_from(SCRAPS), max_size=25))
def test_any_jumble_of_marks_gives_the_same_however_it_is_cut(name, scraps):
    found = parsed(tokenizer(name), "".join(scraps), [WEATHER])
    json.dumps(found, ensure_ascii=False, allow_nan=False).encode()
    assert all(call[0] == "weather" for call in found[2])


def test_nesting_past_the_limit_is_content():
    text = '<tool_call>{"name": "weather", "arguments": {"city": ' + "[" * 2000
    assert parsed(tokenizer("objects"), text, [WEATHER]) == ("", text, [])


def test_events_come_in_order():
    parser = feed(
        parser_for(tokenizer("objects"), [WEATHER]), tokenizer("objects"), f"<think>a</think>b{CALL}{CALL}", 999
    )
    kinds = [type(event) for event in parser.events if not isinstance(event, CallArguments)]
    assert kinds == [Reasoning, Content, CallStart, CallEnd, CallStart, CallEnd]
    assert len({event.id for event in parser.events if isinstance(event, CallStart)}) == 2


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (tagged("weather", city="Oslo").replace("</tool_call>", tagged("weather", city="Oslo")[12:]), "", OSLO * 2),
        (tagged("weather", city="Oslo") + " I wrote </parameter> there.", "I wrote </parameter> there.", OSLO),
        (
            tagged("weather", city="Oslo", days=2).replace("</parameter>\n", "", 1),
            "",
            [("weather", {"city": "Oslo", "days": 2})],
        ),
    ],
)
def test_tags_that_a_model_leaves_out_or_mentions(text, content, calls):
    assert parsed(tokenizer("tags"), text, [WEATHER]) == ("", content, calls)


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("channels", "<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        ("channels", "<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "", [])),
        ("channels", ' to=functions.weather<|channel|>analysis json<|message|>{"city": "Oslo"}', ("", "", OSLO)),
        (
            "channels",
            "<|channel|>commentary<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
            ("", "a\n\nb", []),
        ),
        ("controls", "Well. [THINK]5?[/THINK]4", ("5?", "Well. 4", [])),
        ("bare", "; ".join(['{"name": "weather", "parameters": {"city": "Oslo"}}'] * 2), ("", "", OSLO * 2)),
    ],
)
def test_what_models_write_and_their_templates_do_not(name, text, parts):
    assert parsed(tokenizer(name), text, [WEATHER]) == parts
