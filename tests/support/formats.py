"""Small chat templates, one for each kind of syntax, for tests that must run without llama.cpp's source."""


def _template(answer, cue="", tools="{% if tools %}{{ tools | tojson }}{% endif %}"):
    return (
        tools + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + cue + "{% endif %}"
    )


def _each_call(text, between=""):
    return (
        "{% for call in m.tool_calls %}{% set f = call.function %}" + text + "{% if not loop.last %}" + between
        + "{% endif %}{% endfor %}"
    )  # fmt: skip


_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_NO_THOUGHT = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
_PARAMETERS = (
    "{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
)
_KEYWORDS = "{% for key, value in f.arguments.items() %}{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}"  # noqa: E501
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'

OBJECTS = _template(
    _THOUGHT + "{{ m.content }}" + _each_call(f"<tool_call>\n{_OBJECT}\n</tool_call>", "{{ '\\n' }}"),
    cue=_NO_THOUGHT + "{% endif %}",
)
TAGS = _template(
    _THOUGHT + "{{ m.content }}"
    + _each_call("<tool_call>\n<function={{ f.name }}>\n" + _PARAMETERS + "</function>\n</tool_call>", "{{ '\\n' }}"),
    cue=_NO_THOUGHT + "{% else %}<think>\n{% endif %}",
)  # fmt: skip
KEYWORDS = _template(
    "{{ m.content }}{% if m.tool_calls %}<|tool_call_start|>["
    + _each_call("{{ f.name }}(" + _KEYWORDS + ")", ", ")
    + "]<|tool_call_end|>{% endif %}"
)
CONTROLS = _template(
    "{% if m.thinking %}[THINK]{{ m.thinking }}[/THINK]{% endif %}{{ m.content }}"
    + _each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
)
BARE = _template(
    "{{ '' if m.tool_calls else m.content }}" + _each_call(_OBJECT.replace('"arguments"', '"parameters"'), "; ")
)
CHANNELS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}[{{ reasoning_effort }}]{# <|constrain|> #}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role != 'assistant' %}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
NO_TOOLS = _template("{{ m.content }}", tools="")

ALL = {
    "objects": OBJECTS,
    "tags": TAGS,
    "keywords": KEYWORDS,
    "controls": CONTROLS,
    "bare": BARE,
    "channels": CHANNELS,
    "no tools": NO_TOOLS,
}

# What a model with the template TAGS writes.
ANSWER = "Maybe 5? No.\n</think>\n\n4"
CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nSão Paulo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
CALLING = f"I should look.\n</think>\n\nOne moment.\n\n{CALL}"
ARGUMENTS = {"city": "São Paulo", "days": 2}
