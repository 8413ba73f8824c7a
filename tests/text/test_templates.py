"""A template's limits hold whatever it does, and change nothing within them."""

import functools
import json
import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from support import talker

from qcandle import QcandleError, Tokenizer
from qcandle.text import template_budget
from qcandle.text.template import render

BIG = "{% set big = 'x' * 10000 %}{% set many = range(10000) | list %}"


def repeated(start, step, times=28):
    loop = f"{{% for _ in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}"


EXPRESSIONS = [
    "'x' | center(100000000)",
    "['x'] | map('center', 100000000) | first",
    *(f"'x'.{method}(100000000)" for method in ("center", "ljust", "rjust", "zfill", "encode().center")),
    "('x' | attr('center'))(100000000)",
    "('x' | safe).center(100000000)",
    "'\t'.expandtabs(100000000)",
    "(1).to_bytes(100000000, 'big')",
    "1 | round(10000000, 'floor')",
    "'%100000000d' % 1",
    "'%.*f' % (100000000, 1.0)",
    "'%(a)100000000s' % {'a': 1}",
    "('%(a)s' * 10000) % {'a': big}",
    "'%100000000d' | format(1)",
    "'%100000000d' is odd",
    "'%100000000d' is divisibleby 3",
    "'{:100000000}'.format(1)",
    "'{:{}{}}'.format(1, 10000, '0000')",
    "('{0}' * 10000).format(big)",
    "('{a}' * 10000).format_map({'a': big})",
    "many | join(big)",
    "many | map('string') | join(d=big)",
    "big.join(big)",
    "big.join(many | map('string'))",
    "many | map('center', 10000) | list",
    "many | map('center', 10000) | sort",
    "big | replace('x', big)",
    "big.replace('', big)",
    "big.translate({120: big})",
    "('\n' * 10000) | indent(10000, blank=true)",
    "big | wordwrap(1, wrapstring=big)",
    "many | tojson(indent=10000)",
    "many | tojson(separators=(big, big))",
    "[1] | batch(20000000, 0) | first",
    "[big] * 10000",
    "(big * 100).rfind('xy' + big)",
    "(big * 100).strip('y' * 10000 + 'x')",
    "([[1]] * 60000) | sum(start=[])",
]
STATEMENTS = [
    "{% filter center(100000000) %}x{% endfilter %}",
    *(repeated("'x'", step) for step in ("ns.x + ns.x", "ns.x ~ ns.x", "'%s%s' % (ns.x, ns.x)", "ns.x | tojson")),
    *(repeated("[1]", step) for step in ("[ns.x, ns.x]", "(ns.x, ns.x)", "{1: ns.x, 2: ns.x}")),
    repeated("['x' * 999]", "ns.x + ns.x"),
    repeated("1", "dict(a=ns.x, b=ns.x)"),
    repeated("3", "ns.x * ns.x"),
    repeated("()", "(ns.x,)", 9000),
    repeated("[1]", "ns.x | select", 9000),
    repeated("1", "namespace(before=ns.x, text=big ~ _)", 9000),
    repeated("1", "namespace(before=ns.x, words=(big ~ ' ').split())", 9000),
    "{% set text %}{% for _ in many %}{{ [big] }}{% endfor %}{% endset %}",
    "{% macro twice(x) %}{{ x }}{{ x }}{% endmacro %}" + repeated("'x'", "twice(ns.x)"),
    "{% for _ in many %}" + "x" * 10000 + "{% endfor %}",
    "x" * 500_001,
    pytest.param("{{ [" + "1," * 60_000 + "] }}", marks=pytest.mark.slow),  # tracing its memory is slow
]
HOSTILE = [*(f"{{{{ {expression} }}}}" for expression in EXPRESSIONS), *STATEMENTS]


@pytest.mark.parametrize("source", HOSTILE, ids=lambda source: source[:90])
def test_what_would_be_too_large_is_refused_before_it_is_made(source):
    tracemalloc.start()
    try:
        with pytest.raises(QcandleError, match=r"failed .*(more than \d+ (char|bits|bytes|deep)|width|limit)"):
            render(BIG + source, {})
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in many %}{% for b in many %}{% for c in many %}{% endfor %}{% endfor %}{% endfor %}",
        "{% for a in many %}{% for b in many if not many %}{% endfor %}{% endfor %}",
        "{% for a in many %}{% for b in many %}{% if nothing is sequence %}{% endif %}{% endfor %}{% endfor %}",
        "{{ big | map(attribute='0.' * 9999 + '0') | list }}",
    ],
)
def test_the_clock_is_always_watched(source, monkeypatch):
    monkeypatch.setattr(template_budget, "MAX_SECONDS", 0.05)
    with pytest.raises(QcandleError, match="ran for more than"):
        render(BIG + source, {})


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' | center(5) }}{{ 2.55 | round(1, 'floor') }}{{ '%3d%s' % (1, 'b') }}{{ '{:>4}{k}'.format(1, k=2) }}",
        "{{ 1 ~ none ~ nothing ~ [1, (2,)] ~ {'a': 1} }}{{ 'a\nb' | indent(2, true) }}{{ 'aba' | replace('a', 1, 1) }}",
        "{{ range(5) | select('odd') | map('string') | join('-') }}{{ [[1], [2]] | sum(start=[]) }}{{ 1 < 2 < 3 }}",
        "{% for a, b in {'x': 1, 'y': 2}.items() if b > 1 %}{{ loop.length }}{{ a }}{% else %}none{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else loop.cycle(x, -x) }}{% endfor %}",
        "{% macro m(name) %}<{{ caller(name) }}>{% endmacro %}{% call(x) m(name='n') %}{{ x[::-1] }}{% endcall %}",
        "{% autoescape true %}{% set a = '<' %}{{ a ~ (a | safe) }}{{ [a] }}{% endautoescape %}",
        "{{ [3, 1] | reverse | first }}{{ dict([(1, 2)], function=3) }}{{ 'a b' | wordwrap(1) }}{{ 'é'.encode() }}",
        "{{ nothing | join }}{{ nothing | default('d') }}{{ nothing | trim }}{{ [1, 2, 3] | batch(2, 0) | list }}",
    ],
)
def test_within_the_limits_it_is_jinja(source):
    assert render(source, {}) == ImmutableSandboxedEnvironment().from_string(source).render()


def test_a_method_that_wraps_one_of_str_is_estimated_too():
    class Markup(str):  # as in MarkupSafe 2
        @functools.wraps(str.center)
        def center(self, width):
            pytest.fail("the call was made")

    with pytest.raises(QcandleError, match="center could take"):
        render("{{ text.center(100000000) }}", {"text": Markup("x")})


def test_a_long_conversation_may_be_built_up_piece_by_piece():
    messages = [{"content": f"{n:04}" * 1000} for n in range(700)]
    source = "{% set ns = namespace(text='') %}{% for m in messages %}{% set ns.text = ns.text + m.content %}"
    found = render(source + "{% endfor %}{{ ns.text | trim }}", {"messages": messages})
    assert found == "".join(message["content"] for message in messages)


@pytest.mark.parametrize("key", ["role", "content", "tool_calls"])
def test_a_message_that_is_nested_too_deep_is_refused(key):
    tokenizer = Tokenizer(talker.byte_pair_keys() | {"tokenizer.chat_template": talker.TEMPLATE})
    message = {"role": "user", "content": "x"}
    assert tokenizer.encode_chat([message | {"extra": json.loads("[" * 90 + "]" * 90)}])
    deep = []
    for _ in range(20_000):
        deep = [deep]
    with pytest.raises(QcandleError, match=r"nested more than 100 deep|\[\.\.\.\]"):
        tokenizer.encode_chat([message | {key: deep}])
