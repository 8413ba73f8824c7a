"""A model that cannot go back reads little more of a chat than a model that can."""

import asyncio
import io
import os
from pathlib import Path

import pytest
from support import talker
from support.reading import counting_tokens
from support.serving import serving

import qcandle
from qcandle.cli import console
from qcandle.cli.chat import Conversation
from qcandle.runtime.context import shared_length
from qcandle.runtime.sequence import MOST_CHECKPOINTS
from qcandle.server.engine import Client, Engine, Job

# As Qwen3.5's: the cue to answer opens a thought, and the history has none before the user's last message.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') | list %}"
    "<think>\n\n</think>\n\n{% endif %}{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
)
# As Gemma 3's: nothing marks the end of the system prompt.
FOLDED = (
    "{% for m in messages[1:] %}<|im_start|>{{ m.role }}\n{% if loop.first %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}<|im_start|>model\n"
)
# As Nemotron Nano 2's and Mistral's: only an answer has an end token.
UNENDED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% if m.role == 'assistant' %}<|im_end|>{% endif %}{% endfor %}<|im_start|>assistant\n<think>"
)
# As gpt-oss's: a message of the template's own comes before the system prompt.
CHANNELS = (
    "<|im_start|>system\nYou are a language model.<|end|>"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|im_start|>assistant"
)
SYSTEM = {"role": "system", "content": "Be brief, and be right. " * 30}
LITTLE = 32  # tokens
ENDLESS = {"logit_bias": {talker.END: -100}, "seed": 0}


def user(text):
    return {"role": "user", "content": text}


def published_template():
    """It is in the sources of llama.cpp, which are no part of this project."""
    path = Path(os.environ.get("LLAMA_CPP_SOURCE", "llama.cpp"), "models/templates/Qwen3.5-4B.jinja")
    if not path.exists():
        pytest.skip("set LLAMA_CPP_SOURCE to a checkout of llama.cpp")
    return path.read_text(encoding="utf-8")


def chats():
    """Eight turns, the last of them again, then with another question, and then two new conversations."""
    messages = [SYSTEM]
    for turn in range(8):
        messages = [*messages, user(f"{turn}: what is the use of a book without pictures?")]
        yield messages
        messages = [*messages, {"role": "assistant", "content": f"Hm.</think>Answer {turn} is that it has none."}]
    yield messages[:-1]
    yield [*messages[:-2], user("Or without conversations?")]
    yield [SYSTEM, user("Who stole the tarts?")]
    yield [SYSTEM, user("And why is a raven like a writing-desk?")]


def read_again(model, context, prompt, **options):
    """How many tokens it reads that the context had read before."""
    before = context.tokens
    with counting_tokens() as counts:
        done = model.generate(prompt, context=context, speculate=False, logprobs=0, **ENDLESS, **options)
    assert done == model.generate(prompt, logprobs=0, **ENDLESS, **options)
    return sum(counts) - (len(context) - shared_length(before, done.prompt_tokens))


@pytest.mark.parametrize(
    ("variant", "template", "thinks"),
    [
        ("qwen35", THINKING, True),
        pytest.param("qwen35", THINKING, False, marks=pytest.mark.slow),
        ("qwen35", None, True),
        ("qwen35", None, False),
        pytest.param("lfm2-window", THINKING, True, marks=pytest.mark.slow),
        pytest.param("gemma3", THINKING, True, marks=pytest.mark.slow),
        ("gemma3-keys", FOLDED, True),
        ("qwen35", UNENDED, True),
    ],
    ids=lambda value: {THINKING: "thinking", FOLDED: "folded", UNENDED: "unended", None: "published"}.get(value, value),
)
def test_turns_regenerated_answers_and_new_questions(variant, template, thinks, talker_of):
    model = qcandle.load(talker_of(variant), metadata={"tokenizer.chat_template": template or published_template()})
    context = model.context()
    for index, messages in enumerate(chats()):
        thought = 300 if index == 2 else 3  # once far longer than the window
        variables = {"enable_thinking": thinks}
        assert read_again(model, context, messages, max_tokens=thought, template_variables=variables) <= LITTLE
        assert len(context._sequence.states) <= MOST_CHECKPOINTS


def test_a_system_prompt_that_follows_the_templates_own(talker_of):
    keys = talker.byte_pair_keys() | {"tokenizer.chat_template": CHANNELS}
    for token, text in {1: "<|end|>", 2: "<|call|>", talker.END: "<|return|>"}.items():
        keys["tokenizer.ggml.tokens"][token] = text
        keys["tokenizer.ggml.token_type"][token] = 3
    model = qcandle.load(talker_of("gemma3-keys"), metadata=keys)
    context = model.context()
    assert max(read_again(model, context, messages, max_tokens=3) for messages in chats()) <= LITTLE


@pytest.mark.parametrize("template", [THINKING, None], ids=["thinking", "published"])
def test_a_question_after_many_calls_of_tools(template, talker_of):
    model = qcandle.load(talker_of("qwen35"), metadata={"tokenizer.chat_template": template or published_template()})
    context, messages = model.context(), list(chats())[3]
    for call in range(5):
        assert read_again(model, context, messages, max_tokens=3) <= LITTLE
        messages += [{"role": role, "content": f"{call}: " + "so and so " * 4} for role in ("assistant", "tool")]
    assert read_again(model, context, [*messages, user("And then?")], max_tokens=3) <= LITTLE


@pytest.mark.parametrize("variant", ["qwen35", "gemma3-keys"])
def test_scoring_reads_the_prompt_once(variant, model_of):
    with counting_tokens() as counts:
        scores = model_of(variant).score([1, 2, 3] * 200, [[4] * 400, [5] * 400, [4] * 400])
    assert (sum(counts), scores[0]) == (599 + 3 * 400, scores[2])


@pytest.mark.parametrize("variant", ["qwen35", "gemma3-keys"])
def test_questions_about_one_document(variant, model_of):
    model = model_of(variant)
    context, document = model.context(), SYSTEM["content"]
    short = [read_again(model, context, document + question * 9, max_tokens=2) for question in ("Who? ", "Or why? ")]
    assert short[1] <= 256
    context = model.context()
    long = [read_again(model, context, document + f"{number} Who? " * 150, max_tokens=2) for number in range(3)]
    assert long == [0, len(model.tokenizer.encode(document)), 0]


def test_a_context_that_nobody_will_see_again_gets_no_checkpoints(model_of):
    model = model_of("qwen35")
    with counting_tokens() as counts:
        model.generate([1] * 100, max_tokens=1)
        model.generate_many([[1] * 100], max_tokens=1)
    assert counts == [100, 100]


def test_the_chat_command(talker_of, monkeypatch):
    model = qcandle.load(talker_of("qwen35"), metadata={"tokenizer.chat_template": THINKING})
    conversation = Conversation(model, SYSTEM["content"], None, {"max_tokens": 3, **ENDLESS})
    monkeypatch.setattr(console, "write", io.StringIO().write)
    reads = []
    for turn in range(4):
        if turn == 3:
            conversation.clear()
        with counting_tokens() as counts, console.Reporter(quiet=True) as report:
            conversation.ask(f"Question {turn}", report)
        reads.append(sum(counts))
    assert reads[0] > 700
    assert max(reads[1:]) < 80


@pytest.mark.parametrize("variant", ["qwen35", "gemma3-keys"])
def test_the_server_keeps_conversations_that_share_a_system_prompt(variant, talker_of):
    model = qcandle.load(talker_of(variant), metadata={"tokenizer.chat_template": THINKING})
    engine = Engine(model.context, parallel=3)
    options = {"max_tokens": 3, "logprobs": 0, **ENDLESS}

    async def tokens_read(messages):
        job = Job(model._request(messages, options))
        engine.submit(job, Client())
        async for _ in job:
            pass
        assert job.work.answer.completion() == model.generate(messages, **options)
        return len(job.work.answer.prompt) - job.reused_tokens

    conversations = {name: [SYSTEM] for name in ("Alice", "Bill", "Dinah")}
    reads = []
    for _ in range(4):
        for name, messages in conversations.items():
            messages.append(user(f"{name} asks: " + "why? " * 30))
            reads.append(asyncio.run(tokens_read(messages)))
            messages.append({"role": "assistant", "content": "Because."})
    assert max(reads[1:]) < 225, reads  # a question and an answer have 200


@pytest.mark.slow
def test_the_server(talker_of, tmp_path):
    (tmp_path / "template").write_text(THINKING)
    with serving(talker_of("qwen35"), "--chat-template", tmp_path / "template") as server:
        answers = [server.ask("/v1/chat/completions", {"messages": m, "max_tokens": 3})[1] for m in chats()]
    reads = [a["usage"]["prompt_tokens"] - a["usage"]["prompt_tokens_details"]["cached_tokens"] for a in answers]
    assert reads[0] > 700
    assert max(reads[1:]) < 125  # a question and an answer have 100


def test_a_system_prompt_with_no_end_is_read_twice_and_no_more(talker_of):
    model = qcandle.load(talker_of("gemma3-keys"), metadata={"tokenizer.chat_template": FOLDED})
    context, reads = model.context(), []
    for name in ("Alice", "Bill", "Dinah", "Edith"):
        messages = [SYSTEM]
        for _ in range(3):
            messages.append(user(f"{name} asks: " + "why? " * 80))
            reads.append(read_again(model, context, messages, max_tokens=3))
            messages.append({"role": "assistant", "content": "Because it is so, and not otherwise."})
    assert [index for index, count in enumerate(reads) if count > LITTLE] == [3]
