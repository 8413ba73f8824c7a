"""What a real template writes for a message, the parser reads back as that message."""

import os
from itertools import takewhile
from pathlib import Path

import pytest
from support import formats, templates
from support.replies import WEATHER, parsed, tool

import qcandle
from qcandle import QcandleError, Tokenizer
from qcandle.replies.learning import syntax_of
from qcandle.replies.syntax import atoms
from qcandle.text.messages import Disguise

QUESTION = {"role": "user", "content": "Is it warm?"}
THOUGHT = "Maybe 5? No.\n\nI could use {braces} or <tags> here."
CONTENT = 'It is 4 °C.\n\n```json\n{"name": "weather", "arguments": {}}\n```\nSo: a < b.'
KINDS = {"on": {"type": "boolean"}, "ratio": {"type": "number"}, "version": {"type": "string"}}
TOOLS = [WEATHER, tool("set_all", **KINDS, rules={"type": "array", "items": {"type": "object"}})]
CALLS = [
    ("weather", {"city": "São Paulo, <b>BR</b>", "days": 3}),
    ("set_all", {"on": False, "ratio": -0.5, "version": "3.10", "rules": [{"deep": [True, 2], "a/b c": "a b"}]}),
]

WRITING_NO_CALLS = {  # or failing on them
    *(
        "HuggingFaceTB-SmolLM3-3B",
        "Kimi-K2-Instruct",
        "Kimi-K2-Thinking",
        "LFM2-8B-A1B",
        "LFM2.5-Instruct",
        "Qwen3-ASR",
    ),
    *("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "google-gemma-2-2b-it", "ibm-granite-granite-3.3-2B-Instruct"),
    *("llama-cpp-rwkv-world", "meetkai-functionary-medium-v3.2", "microsoft-Phi-3.5-mini-instruct"),
}
FAILING = {
    "CohereForAI-c4ai-command-r-plus-tool_use": "instructions follow each turn, which has no end",
    "muse-spark": "content beside a call has a channel of its own",
    "MiniMax-M3": "arguments are nested XML",
}


def message(thought="", content="", calls=()):
    listed = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    thoughts = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought) if thought else {}
    return {"role": "assistant", "content": content, **thoughts} | ({"tool_calls": listed} if calls else {})


def written(tokenizer, answer):
    """The part of the prompt that the template keeps, and from there to the end of the turn what the model writes."""

    def render(messages, is_prompt):
        variables = {"tools": TOOLS, "enable_thinking": True, "thinking": True, "add_generation_prompt": is_prompt}
        return tokenizer._render_chat(messages, variables, Disguise(tokenizer._controls)).partition("warm?")[2]

    prompt, whole = render([QUESTION], True), render([QUESTION, answer], False)
    pairs = zip(*(atoms(text, tokenizer._controls) for text in (prompt, whole)), strict=False)
    kept = "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    reply = whole.removeprefix(kept)
    for token in tokenizer._vocabulary.turn_ends:
        reply = reply.partition(tokenizer._vocabulary.tokens[token])[0]
    return kept, reply


def check_round_trips(tokenizer):
    """How many calls came back."""
    answers = [
        (THOUGHT, CONTENT, []),
        ("", CONTENT, []),
        (THOUGHT, "", CALLS),
        ("", "", CALLS[1:]),
        ("", "Wait.", CALLS[:1]),
    ]
    checked = []
    for thought, content, calls in answers:
        try:
            prompt, text = written(tokenizer, message(thought, content, calls))
        except QcandleError:  # one call at a time, for example
            continue
        shown = [call for call in calls if call[0] in text] if calls else []
        syntax = syntax_of(tokenizer)
        stage = syntax.stage_after(prompt)
        if THOUGHT not in text and stage == "thought" and syntax.thought_end.strip() not in text:
            continue  # the model always thinks, and the template did not close a thought that it left out
        found = parsed(tokenizer, text, TOOLS, stage)
        if thought:
            assert found[0] == (thought if thought in text else ""), text
        if calls and not thought:  # gpt-oss writes the content beside a call as its thought
            assert (found[0] + found[1]).strip() == (content if content in text else ""), text
        else:
            assert found[1].strip() == content, text
        assert found[2] == shown, text
        checked += [len(shown)]
    assert checked
    return sum(checked)


@pytest.mark.parametrize("name", formats.ALL)
def test_each_kind_of_syntax(name):
    made = check_round_trips(Tokenizer(templates.vocabulary(formats.ALL[name])))
    assert made == {"no tools": 0, "channels": 3}.get(name, 4)


@templates.needed
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.xfail(reason=FAILING[name], strict=True)] if name in FAILING else [])
        for name in templates.FOR_CHAT
    ],
)
def test_a_real_template(name):
    tokenizer = templates.tokenizer(name)
    assert bool(check_round_trips(tokenizer)) == (name not in WRITING_NO_CALLS)


@pytest.mark.slow
@templates.needed
def test_gemma_4_with_its_real_vocabulary():
    keys = qcandle.open(Path(os.environ["LLAMA_CPP_SOURCE"], "models/ggml-vocab-gemma-4.gguf")).metadata
    template = {"tokenizer.chat_template": templates.source("google-gemma-4-31B-it")}
    assert check_round_trips(Tokenizer({**keys, **template})) == 4
