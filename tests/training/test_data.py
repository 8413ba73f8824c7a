"""From a data set's entries to each step's batch and learning rate."""

import pytest
from support import talker

import qcandle
from qcandle.training import data
from qcandle.training.data import Encoder, checked_entry, split
from qcandle.training.schedule import Schedule

BYTES = qcandle.Tokenizer(talker.byte_pair_keys() | {"tokenizer.chat_template": talker.TEMPLATE})
PIECES = qcandle.Tokenizer(talker.sentence_piece_keys())  # which wants BOS, and has no template
QUESTION = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": "b"}
ASKED = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"


def shown(tokenizer, lesson):
    """What is only read, and what is learned."""
    start = lesson.is_target.index(True)
    assert all(lesson.is_target[start:])
    return tokenizer.decode(lesson.ids[:start], special=True), tokenizer.decode(lesson.ids[start:], special=True)


@pytest.mark.parametrize(
    ("fields", "raw", "expected"),
    [
        ({"text": "abc", "messages": None, "id": 1}, False, ("a", "bc<|im_end|>")),
        ({"messages": [QUESTION, ANSWER], "prompt": "a"}, False, (ASKED, "b<|im_end|>")),
        ({"prompt": "a", "completion": "b"}, False, (ASKED, "b<|im_end|>")),
        ({"prompt": "a", "completion": "b"}, True, ("a", "b<|im_end|>")),
        ({"prompt": "a", "completion": "b", "tools": [1]}, False, (f"[1]{ASKED}", "b<|im_end|>")),
        ({"prompt": "a", "completion": "b", "tools": "[1]"}, False, (f"[1]{ASKED}", "b<|im_end|>")),
        ({"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"mood": 1}}, False, (f"[1]{ASKED}", "b<|im_end|>")),
        (
            {"prompt": [QUESTION, ANSWER, QUESTION], "completion": [ANSWER], "template_variables": {"mood": "x"}},
            False,
            (f"[x]{ASKED}b<|im_end|>\n{ASKED}", "b<|im_end|>"),
        ),
    ],
)
def test_each_kind_of_line(fields, raw, expected):
    (lesson,) = Encoder(BYTES, raw, False).lessons(checked_entry(fields))
    assert shown(BYTES, lesson) == expected


def test_a_completion_gets_no_space_of_its_own():
    (lesson,) = Encoder(PIECES, False, False).lessons(checked_entry({"prompt": "he", "completion": "llo"}))
    assert PIECES.decode(lesson.ids, special=True) == "<s>hello</s>"
    assert lesson.is_target == [False, False, True, True, True]


def windows(tokenizer, text, parse_special=False):
    encoder = Encoder(tokenizer, False, parse_special)
    return list(encoder.windows(encoder.tokens(text), 3))


def test_windows_have_each_target_once():
    assert [shown(BYTES, window) for window in windows(BYTES, "abcdefgh")] == [("a", "bcd"), ("d", "efg"), ("g", "h")]
    assert [PIECES.decode(window.ids, special=True) for window in windows(PIECES, "abcd")] == ["<s>ab", "<s>cd"]
    assert windows(BYTES, "a<|im_end|>", parse_special=True)[0].ids == [97, talker.END]
    assert windows(BYTES, "a<|im_end|>")[0].ids == list(b"a<|i")


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
def test_a_long_text_is_cut_only_between_lines(tokenizer, monkeypatch):
    monkeypatch.setattr(data, "_STRETCH", data._STRETCH.replace("1000000", "3"))
    text = "hello<|im_end|> hello\n\nhello</s>\n"
    assert list(Encoder(tokenizer, False, True).tokens(text)) == tokenizer.encode(text, parse_special=True)


@pytest.mark.parametrize(
    ("count", "share", "held"), [(9, None, 0), (50, None, 5), (5000, None, 32), (9, 0.01, 1), (50, 0, 0), (50, 0.5, 25)]
)
def test_the_split(count, share, held):
    kept, held_out = split(range(count), share, 3)
    assert (len(held_out), sorted(kept + held_out)) == (held, list(range(count)))


def test_an_epoch_has_each_example_once_in_an_order_of_its_own():
    schedule = Schedule(examples=10, batch_size=4, steps=6, warmup=0, peak_rate=1, final_share=0, seed=0)
    first, second = ([index for step in steps for index in schedule.batch(step)] for steps in ((1, 2, 3), (4, 5, 6)))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert [schedule.epoch(step) for step in (1, 3, 4)] == [1, 1, 2]


def test_the_learning_rate_rises_and_then_follows_a_cosine():
    schedule = Schedule(examples=1, batch_size=1, steps=5, warmup=2, peak_rate=10, final_share=0.2, seed=0)
    assert list(map(schedule.learning_rate, range(1, 6))) == pytest.approx([5, 10, 8, 4, 2])
    assert schedule._replace(steps=1, warmup=0).learning_rate(1) == 10
