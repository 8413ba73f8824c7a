import json
import os
import re
from pathlib import Path

import pytest
from support import templates
from support.processes import run_python
from support.replies import HI, saying

from qcandle import QcandleError

WILD = {"temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 300}


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"regex": r"^[0-9]{3}/(a|é)$"}, r"[0-9]{3}/(a|é)"),
        ({"grammar": '# a comment\nroot ::= item ("," item){1,2}\nitem ::= [a-c] | "\\n"'}, r"([a-c\n],){1,2}[a-c\n]"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": r'root ::= [\x41-\u0043\]/-] "\"\\" (| "#") [^\x00-\U0010FFFE]?'}, '[A-C\\]/-]"\\\\#?\U0010ffff?'),
        ({"grammar": "root ::= <think> (<[97]> | <[98]>)"}, "<think>[ab]"),
        ({"grammar": 'start: WORD "!"\nWORD: /[a-z]{2}/'}, "[a-z]{2}!"),
        ({"grammar": '?start: "yes" | "no"'}, "yes|no"),
    ],
)
@pytest.mark.parametrize("prompt", ["x", HI])
def test_an_answer_keeps_to_it(model, prompt, option, pattern):
    answers = model.generate_many([prompt] * 2, **option, **WILD) + [
        model.generate(prompt, seed=seed, **option, **WILD) for seed in range(6)
    ]
    assert all(re.fullmatch(pattern, done.text) and done.finish_reason == "stop" for done in answers)
    assert len({done.text for done in answers}) > 1


@pytest.mark.parametrize("recursion", ["", '| "(" root ")"'])
def test_a_rule_of_gbnf_does_not_swallow_what_follows_it(model, recursion):
    done = saying(model, "singing", grammar=f'root ::= word "ing" {recursion}\nword ::= [a-z]+', max_tokens=20)
    assert (done.text, done.finish_reason) == ("singing", "stop")


@templates.needed
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json", json.dumps({"a": [1.5, None, {"b": "c\n"}]})),
        ("json_arr", '[\n{"a": 1},\n2]'),
        ("arithmetic", "a+1=b\n"),
        ("chess", "1. e4 e5\n2. Nf3 Nc6\n"),
        ("list", "- one\n- two\n"),
        ("english", "Two words."),
        ("japanese", "こんにちは"),
        ("c", "int main(){return 1;}"),
    ],
)
def test_the_grammars_of_llama_cpp(model, name, text):
    grammar = Path(os.environ["LLAMA_CPP_SOURCE"], "grammars", f"{name}.gbnf").read_text(encoding="utf-8")
    assert saying(model, text, "x", grammar=grammar, max_tokens=99).text == text
    assert "\0" not in saying(model, "\0", "x", grammar=grammar, max_tokens=1).text or name == "list"


@pytest.mark.parametrize(
    ("option", "saying_"),
    [
        ({"regex": "(a"}, "the regex cannot be used"),
        ({"regex": r"(?<=a)b"}, "look-"),
        ({"regex": re.compile("a")}, "must be a str"),
        ({"grammar": "root ::= missing"}, "no rule 'missing'"),
        ({"grammar": 'a ::= "b"'}, "no rule 'root'"),
        ({"grammar": 'root ::= "a"\nb ::= ("a" @'}, "line 2 has '@'"),
        ({"grammar": 'root ::= ("a"'}, "a closed group"),
        ({"grammar": "root ::= <none>"}, "<none> is not one token"),
        ({"grammar": "nonsense"}, "the grammar cannot be used"),
        ({"grammar": "x" * 100_001}, "100000 characters"),
        ({"json_schema": [1]}, "is a dictionary"),
    ],
)
def test_a_bad_one_is_refused_in_one_line(model, option, saying_):
    with pytest.raises(QcandleError, match=re.escape(saying_)) as caught:
        model.stream(HI, **option)
    assert "\n" not in str(caught.value)


def test_no_grammar_ends_the_process(talker_path):
    program = """if True:
        import json, sys, qcandle
        model = qcandle.load(sys.argv[1])
        parts = {f"{n:x}": {"$ref": f"#/d/{n + 1:x}"} for n in range(3900)} | {f"{3900:x}": {"const": 7}}
        for option in (
            {"regex": "(" * 45_000 + "a" + ")" * 45_000},
            {"grammar": "start: " + "(" * 45_000 + '"a"' + ")" * 45_000},
            {"grammar": "root ::= " + "(" * 45_000 + '"a"' + ")" * 45_000},
            {"grammar": "start: R0\\n" + "".join(f"R{n}: R{n + 1}\\n" for n in range(7000)) + 'R7000: "a"'},
            {"grammar": "start: %json " + json.dumps({"$ref": "#/d/0", "d": parts}, separators=(",", ":"))},
        ):
            try:
                model.generate("x", max_tokens=2, **option)
            except qcandle.QcandleError:
                pass
            print("alive")
    """
    assert run_python("-c", program, talker_path).stdout == "alive\n" * 5
