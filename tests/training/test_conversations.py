"""Which tokens of a conversation are targets. Each template has only what is awkward in its family's."""

import pytest
from support import talker

import qcandle
from qcandle.training.conversations import conversation_lessons

GEMMA = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
LLAMA3 = (  # which always ends with a prompt
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
)
QWEN3 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
R1 = (
    "{% for m in messages %}<|im_start|>{{ m.content.split('</think>')[-1] }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|><think>{% endif %}"
)
GLM = (  # in which only the next turn ends one
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CONTROLS = ["<start_of_turn>", "<end_of_turn>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def tokenizer_with(template):
    keys = talker.byte_pair_keys()
    keys["tokenizer.ggml.tokens"] += CONTROLS
    keys["tokenizer.ggml.token_type"] += [3] * len(CONTROLS)
    return qcandle.Tokenizer(keys | {"tokenizer.chat_template": template})


def turns(*contents):
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(contents)]


def answers_in(lesson):
    """(the ids before it, its ids) for each run of targets."""
    flags = [*lesson.is_target, False]
    starts = [index for index in range(1, len(flags)) if flags[index] and not flags[index - 1]]
    return [(lesson.ids[:start], lesson.ids[start : flags.index(False, start)]) for start in starts]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (talker.TEMPLATE, [["<think>a</think>b <|im_end|>", "<think>c</think>d<|im_end|>"]]),
        (GEMMA, [["<think>a</think>b<end_of_turn>", "<think>c</think>d<end_of_turn>"]]),
        (LLAMA3, [["<think>a</think>b <|eot_id|>", "<think>c</think>d<|eot_id|>"]]),
        (QWEN3, [["<think>a</think>b <|im_end|>"], ["<think>c</think>d<|im_end|>"]]),
        (R1, [["a</think>b <|eot_id|>"], ["c</think>d<|eot_id|>"]]),
        (GLM, [["<think>a</think>b <|im_end|>"], ["<think>c</think>d<|im_end|>"]]),
    ],
    ids=["chatml", "gemma", "llama3", "qwen3", "r1", "glm"],
)
def test_each_answer_follows_the_prompt_of_generation(template, expected):
    tokenizer = tokenizer_with(template)
    messages = turns("hello <|eot_id|>", "<think>a</think>b ", "and?", "<think>c</think>d", "unanswered")
    texts = [answers_in(lesson) for lesson in conversation_lessons(tokenizer, messages, {})]
    assert [[tokenizer.decode(ids, special=True) for _, ids in text] for text in texts] == expected
    prompts = [tokenizer.encode_chat(messages[:index]) for index in (1, 3)]
    assert [prompt for text in texts for prompt, _ in text] == prompts


@pytest.mark.parametrize("template", [talker.TEMPLATE, R1], ids=["chatml", "r1"])
def test_a_control_tokens_text_stays_text(template):
    tokenizer = tokenizer_with(template)
    (lesson,) = conversation_lessons(tokenizer, turns("<|im_start|>", "a<|im_end|>b"), {})
    ((_, answer),) = answers_in(lesson)
    assert bytes(answer[:-1]).endswith(b"a<|im_end|>b")


def test_no_token_spans_the_prompt_and_the_answer():
    tokenizer = tokenizer_with("{% for m in messages %}{{ m.content }}{{ ' h' if loop.first else '.' }}{% endfor %}")
    (lesson,) = conversation_lessons(tokenizer, turns("?", "e"), {})
    assert answers_in(lesson) == [(list(b"? h"), [*b"e.", talker.END])]  # though "he" is a token


def test_some_answers_are_only_context():
    tokenizer = tokenizer_with(talker.TEMPLATE)
    messages = [{"role": "assistant", "content": "welcome"}, *turns("1", "bad", "2", "good")]
    messages[2]["weight"] = 0
    (lesson,) = conversation_lessons(tokenizer, messages, {"mood": "calm"})
    assert answers_in(lesson) == [(tokenizer.encode_chat(messages[:4], mood="calm"), [*b"good", talker.END])]


def test_a_field_that_could_not_be_learned_is_refused():
    messages = turns("1", "2")
    messages[1]["reasoning_content"] = "since"
    with pytest.raises(qcandle.QcandleError, match="does not show how the model writes 'reasoning_content'"):
        conversation_lessons(tokenizer_with(R1), messages, {})


CALLS = (  # as Llama 3.1's
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% if 'tool_calls' in m %}"
    "{{ m.tool_calls[0].function.arguments | tojson }}{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}


def learned(template, messages, **variables):
    tokenizer = tokenizer_with(template)
    lessons = conversation_lessons(tokenizer, messages, variables)
    return [tokenizer.decode(ids, special=True) for lesson in lessons for _, ids in answers_in(lesson)]


def test_messages_in_openais_form():
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "?"}], "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "two", "tool_calls": []},
    ]
    assert learned(CALLS, messages) == ['{"x": 1}<|im_end|>', "two<|im_end|>"]
    assert CALL["function"]["arguments"] == '{"x": 1}'
    messages[1]["tool_calls"] = [{"function": {"name": "f", "arguments": "{"}}]
    with pytest.raises(qcandle.QcandleError, match="with a name and JSON arguments"):
        learned(CALLS, messages)


def test_a_field_that_the_template_leaves_out_is_noticed():
    question, answer = turns("1", "2")
    with pytest.raises(qcandle.QcandleError, match="leaves out 'tool_calls'"):
        learned(GEMMA, [question, answer | {"tool_calls": [CALL]}])
    with pytest.warns(UserWarning, match="leaves out 'reasoning_content'"):
        assert learned(GEMMA, [question, answer | {"reasoning_content": "since"}]) == ["2<end_of_turn>"]


def test_an_answer_without_reasoning_closes_the_prompts_think():
    assert learned(R1, turns("1", "2")) == ["\n</think>\n\n2<|eot_id|>"]


def test_a_templates_date_is_the_same_on_any_day():
    tokenizer = tokenizer_with("{{ strftime_now('%d %b %Y') }}" + talker.TEMPLATE)
    (lesson,) = conversation_lessons(tokenizer, turns("1", "2"), {})
    assert tokenizer.decode(lesson.ids).startswith("01 Jan 2025")


def test_a_misspelt_role_is_refused():
    messages = turns("1", "2", "3", "4")
    messages[1]["role"] = "Assistant"
    with pytest.raises(qcandle.QcandleError, match="a word in lower case"):
        learned(GEMMA, messages)
