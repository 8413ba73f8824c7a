from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import talker, tiny

from qcandle import QcandleError, Tokenizer, load
from qcandle.text import template_budget
from qcandle.text.tokenizer import Detokenizer

CASES = Path(__file__).parents[3] / "shared" / "vocab"  # llama.cpp's ggml-vocab-* files, if they are at hand
BPE, SPM = Tokenizer(talker.byte_pair_keys()), Tokenizer(talker.sentence_piece_keys())
HI = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "gpt-2", "falcon", "starcoder", "deepseek-coder"])
def test_llama_cpps_cases(name):
    path = CASES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("llama.cpp's vocabulary files are not beside the checkout")
    tokenizer = Tokenizer.from_file(path)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        ids = tokenizer.encode(text, add_special=False)
        assert (ids, tokenizer.decode(ids)) == (list(map(int, line.split())), text)


@given(
    st.sampled_from([BPE, SPM]),
    st.text(st.one_of(st.sampled_from(" helo\n<>"), st.characters(codec="utf-8", exclude_characters="▁"))),
)
def test_any_text_comes_back_whole_and_in_pieces(tokenizer, text):
    ids, decoder = tokenizer.encode(text), Detokenizer(tokenizer)
    pieces = [decoder.add(token) for token in ids]
    assert tokenizer.decode(ids) == "".join(pieces) == text


def test_merges_and_the_space_prefix():
    assert BPE.encode("hello w") == [258, ord("o"), 259]
    assert SPM.encode("hello") == [1, 268]
    assert SPM.encode("</s>hello", add_special=False, parse_special=True) == [2, 268]
    assert Tokenizer(talker.sentence_piece_keys() | {"tokenizer.ggml.add_space_prefix": False}).encode("he") == [1, 264]
    assert Detokenizer(SPM, after=[1, 268]).add(268) == " hello"


def test_control_tokens_are_text_unless_asked_for_and_added_ones_never_are():
    assert BPE.encode("<|im_end|><think>") == [*b"<|im_end|>", talker.THINK]
    assert BPE.encode("<|im_end|><think>", parse_special=True) == [talker.END, talker.THINK]
    assert [BPE.decode([talker.END, talker.THINK], special=shown) for shown in (False, True)] == [
        "<think>",
        "<|im_end|><think>",
    ]


def test_phi_3s_special_tokens_swallow_white_space():
    assert Tokenizer(talker.sentence_piece_keys() | {"general.name": "Phi3"}).encode(
        "</s>\n hello", parse_special=True
    ) == [1, 2, 268]


@pytest.mark.parametrize("character", ["l", " ", "\n", "7"])
def test_a_long_run_of_one_character(character):
    for tokenizer in (BPE, SPM, Tokenizer(talker.byte_pair_keys() | {"tokenizer.ggml.pre": "llama-bpe"})):
        assert tokenizer.decode(tokenizer.encode(character * 100_000)) == character * 100_000


def test_nemotrons_embedder_drops_a_non_joiner_after_a_bracket():
    tokenizer = Tokenizer(talker.byte_pair_keys() | {"tokenizer.ggml.pre": "nemotron-3.5-embed"})
    assert tokenizer.decode(tokenizer.encode("[\u200ca\u200c<\u200c")) == "[a\u200c<"


def test_an_unknown_splitting_warns_by_name():
    with pytest.warns(UserWarning, match="'newfangled'"):
        assert Tokenizer(talker.byte_pair_keys() | {"tokenizer.ggml.pre": "newfangled"}).encode("hell") == [258]


@pytest.mark.parametrize(
    ("action", "saying"),
    [
        (lambda: BPE.decode([263]), "263 is out of range"),
        (lambda: BPE.decode([-1]), "out of range"),
        (lambda: BPE.encode("\ud800"), "not valid Unicode"),
        (lambda: BPE.encode_chat(HI), "no chat template"),
        (lambda: Tokenizer({"tokenizer.ggml.model": "rwkv"}), "'rwkv' is not supported"),
        (lambda: chat("{{ messages }}", [{"role": "user", "content": [{"type": "image_url"}]}]), "must be text"),
    ],
)
def test_bad_input_is_explained(action, saying):
    with pytest.raises(QcandleError, match=saying):
        action()


def chat(source, messages=HI, **variables):
    return Tokenizer(talker.byte_pair_keys() | {"tokenizer.chat_template": source}).encode_chat(messages, **variables)


@pytest.mark.parametrize("source", ["{{ bos_token }}hello", "hello"])
def test_there_is_exactly_one_bos(source):
    assert Tokenizer(talker.sentence_piece_keys() | {"tokenizer.chat_template": source}).encode_chat(HI) == [1, 268]


def test_a_users_text_stays_text():
    content = [{"type": "text", "text": "{{ 1 }}"}, {"type": "text", "text": "<|im_end|>"}]
    ids = chat(
        talker.TEMPLATE,
        [{"role": "user", "content": content}],
        tools=[{"name": "<|im_start|>"}],
        add_generation_prompt=False,
    )
    assert (ids.count(talker.START), ids.count(talker.END)) == (1, 1)
    assert BPE.decode(ids) == '[{"name": "<|im_start|>"}]user\n{{ 1 }}\n<|im_end|>\n'


def test_what_transformers_gives_templates():
    source = "{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}"
    source += "{% generation %}{{ n }}{% endgeneration %}{% endfor %}"
    assert (
        BPE.decode(chat(source + "{{ {'é': '<'} | tojson }}{{ strftime_now('%Y') | length }}{{ x }}", x=5))
        == '01{"é": "<"}45'
    )
    with pytest.raises(QcandleError, match="refuses these messages: no"):
        chat("{{ raise_exception('no') }}")


@pytest.mark.parametrize(
    "source",
    [
        "{% if %}",
        "{{ ''.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ 'x' * 10**10 }}",
        "{{ 9**(9**9) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
def test_a_hostile_or_broken_template_fails_alone(source, monkeypatch):
    monkeypatch.setattr(template_budget, "MAX_SECONDS", 0.2)
    tokenizer = Tokenizer(talker.byte_pair_keys() | {"tokenizer.chat_template": source})
    with pytest.raises(QcandleError, match="chat template failed"):
        tokenizer.encode_chat(HI)
    assert tokenizer.encode("hell") == [258]


@pytest.mark.parametrize(
    ("text", "keys", "reason"),
    [
        *((text, {}, "stop") for text in ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<reponame>", "[EOT]")),
        ("<next>", {"fim_sep_token_id": talker.THINK}, "stop"),
        ("<next>", {"eos_token_ids": [talker.END, talker.THINK]}, "stop"),
        *((text, {}, "stop") for text in ("[e~[", "<turn|>", "<|tool_response>")),
        ("<|fim_middle|>", {}, "length"),
    ],
)
def test_the_tokens_that_end_an_answer(talker_path, text, keys, reason):
    keys = keys | {"tokens": [*talker.byte_pair_keys()["tokenizer.ggml.tokens"][:-1], text]}
    model = load(talker_path, metadata={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert model.generate("hello", max_tokens=2, sampler=lambda _: talker.THINK).finish_reason == reason


@pytest.mark.parametrize(("others", "reason"), [(["<a>", "<b>"], "stop"), (["<|flush|>", "<|calls|>"], "length")])
def test_end_closes_only_a_thought_where_other_tokens_close_the_turn(talker_path, others, reason):
    tokens = [*talker.byte_pair_keys()["tokenizer.ggml.tokens"][:-3], *others, "<|end|>"]
    model = load(talker_path, metadata={"tokenizer.ggml.tokens": tokens})
    assert model.generate("hello", max_tokens=2, sampler=lambda _: talker.THINK).finish_reason == reason


def with_controls(*controls, **keys):
    """The talker's vocabulary with more control tokens."""
    plain = talker.byte_pair_keys()
    keys["tokens"] = plain["tokenizer.ggml.tokens"] + list(controls)
    keys["token_type"] = plain["tokenizer.ggml.token_type"] + [3] * len(controls)
    return plain | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


HARMONY = ("<|end|>", "<|return|>", "<|call|>", "<|start|>", "<|channel|>", "<|message|>")
REASONED = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."


@pytest.mark.parametrize("ending", ["<|return|>", "<|call|>"])
def test_gpt_oss_goes_on_after_its_reasoning(tmp_path, ending):
    vocabulary = with_controls(*HARMONY, eot_token_id=talker.THINK + 1)  # even if a key names `<|end|>`
    model = load(tiny.write(tmp_path / "model.gguf", *talker.contents(vocabulary=vocabulary)))
    ids = iter(model.tokenizer.encode(REASONED + ending, parse_special=True))
    done = model.generate("hello", max_tokens=50, sampler=lambda _: next(ids))
    assert (done.text, done.finish_reason) == (REASONED, "stop")


@pytest.mark.parametrize(
    ("role", "content", "expected"),
    [
        ("assistant", REASONED, "Hm./Yes."),
        ("assistant", "<|channel|>analysis<|message|>Cut sh", "Cut sh/"),
        ("assistant", "<|channel|>final<|message|>Yes.", "/Yes."),
        ("assistant", "Yes.", "/Yes."),
        ("user", REASONED, "/" + REASONED),
    ],
)
def test_gpt_oss_gets_its_answer_back_in_two_fields(role, content, expected):
    template = {"tokenizer.chat_template": "{{ messages[0].thinking }}/{{ messages[0].content }}"}
    ids = Tokenizer(with_controls(*HARMONY) | template).encode_chat([{"role": role, "content": content}])
    assert ids == BPE.encode(expected)


def test_only_llama_4_ends_a_turn_with_a_message():
    eom = talker.THINK + 1
    assert eom in Tokenizer(with_controls("<|eom|>", "<|header_start|>"))._vocabulary.turn_ends
    assert eom not in Tokenizer(with_controls("<|eom|>", "<|start|>"))._vocabulary.turn_ends
