"""Checkpoints that are written from GGUF files. test_travel.py loads them in transformers."""

import json

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file
from support import talker
from support.adapters import write_peft
from support.checkpoints import unigram, word_piece, write_checkpoint
from support.processes import fails, run

import qcandle
from qcandle import QcandleError
from qcandle.cli.rewrite import _means_folder
from qcandle.convert.export.folder import save_checkpoint
from qcandle.convert.export.tokenizer import tokenizer_json
from qcandle.convert.folder import open_folder
from qcandle.convert.rotary import llama3_factors
from qcandle.convert.settings import Settings
from qcandle.convert.vocabularies import vocabulary_metadata
from qcandle.files.model_file import ModelFile
from qcandle.progress import silent
from qcandle.tensor.qtensor import from_array

TEXTS = [
    "hello w",
    " hello\n\nhe  ",
    "He\u0301llo,  the lower   wall 1234",
    "<s> he</s>hello<|im_end|> <think> ll",
    "",
]


def export(folder, metadata, arrays, type_name="F32"):
    file = ModelFile(metadata, {name: from_array(array) for name, array in arrays.items()})
    save_checkpoint(folder, file, type_name, silent, 1)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("variant", ["llama", "qwen3"])
def test_a_checkpoint_comes_back_as_it_was(tmp_path, variant):
    write_checkpoint(tmp_path / "first", variant)
    save_checkpoint(tmp_path / "back", open_folder(tmp_path / "first"), "F32", silent, 1)
    first, back = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "back"))
    assert first.keys() == back.keys()
    assert all(np.array_equal(first[name].astype("f4"), back[name]) for name in first)
    assert (tmp_path / "back/chat_template.jinja").read_text() == talker.TEMPLATE


@pytest.mark.parametrize("variant", ["llama-biases-tied", "qwen35", "gemma3", "phi3", "qwen3moe", "granitemoe"])
def test_converting_it_again_gives_the_files_tensors(tmp_path, variant):
    metadata, arrays = talker.contents(variant)
    export(tmp_path, metadata, arrays)
    again = open_folder(tmp_path).tensors
    assert again.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_allclose(again[name], array, atol=1e-6, err_msg=name)


def test_fused_matrices_are_parted_and_missing_biases_are_zeros(tmp_path):
    metadata, arrays = talker.contents()
    fused = dict(arrays)
    fused["blk.0.attn_qkv.weight"] = np.vstack([fused.pop(f"blk.0.attn_{part}.weight") for part in "qkv"])
    fused["blk.1.ffn_up.weight"] = np.vstack([fused.pop(f"blk.1.ffn_{part}.weight") for part in ("gate", "up")])
    assert export(tmp_path, metadata, fused | {"blk.1.attn_v.bias": np.ones(32, "f4")})["attention_bias"]
    again = open_folder(tmp_path).tensors
    assert all(np.array_equal(again[name], array) for name, array in arrays.items())
    assert [np.sum(again[f"blk.{layer}.attn_v.bias"].dequantize()) for layer in (0, 1)] == [0, 32]


@pytest.mark.parametrize(("low", "high", "length"), [(1, 4, 8192), (2, 40, 1000), (1, 1.1, 500)])
def test_llama_3s_settings_are_found_from_their_factors(tmp_path, low, high, length):
    metadata, arrays = talker.contents()
    rope = Settings({"factor": 32.0, "low_freq_factor": low, "high_freq_factor": high}, "")
    factors = llama3_factors(rope, 5e5, 16, length)
    config = export(tmp_path, metadata | {"llama.rope.freq_base": 5e5}, arrays | {"rope_freqs.weight": factors})
    np.testing.assert_allclose(open_folder(tmp_path).tensors["rope_freqs.weight"], factors, rtol=1e-5)
    assert (config["rope_scaling"]["high_freq_factor"] == 4) == (high == 4)


@pytest.mark.parametrize(
    ("variant", "keys", "tensors", "saying"),
    [
        ("gemma2", {}, {}, "not known for 'gemma2'"),
        ("mixtral", {}, {}, "experts of 6"),
        ("llama-rope-freqs-long", {}, {}, "values of 'rope_freqs.weight'"),
        ("gemma4", {}, {}, "values of 'rope_freqs.weight'"),
        ("qwen35-epsilon", {}, {}, "epsilon"),
        ("llama", {"llama.rope.dimension_count": 8}, {}, "rope.dimensions of 8"),
        ("qwen3moe", {"qwen3moe.expert_weights_scale": 2.0}, {}, "expert_scale of 2"),
        ("llama", {"tokenizer.ggml.model": "none"}, {}, "tokenizer 'none'"),
        ("llama", {}, {"output.bias": (263,)}, "no place for the tensor 'output.bias'"),
        ("llama", {}, {"blk.0.attn_sinks.weight": (6,)}, "no place for the tensor 'blk.0.attn_sinks.weight'"),
        ("phi3", {}, {"blk.1.ffn_up.weight": (64, 96), "blk.1.ffn_down.weight": (96, 32)}, r"ffn_down: \[32, 128\]"),
    ],
)
def test_what_cannot_be_expressed_is_named(tmp_path, variant, keys, tensors, saying):
    metadata, arrays = talker.contents(variant)
    with pytest.raises(QcandleError, match=saying):
        export(tmp_path / "out", metadata | keys, arrays | {name: np.ones(s, "f4") for name, s in tensors.items()})
    assert list(tmp_path.iterdir()) == []


def test_a_failure_on_the_way_leaves_nothing(tmp_path):
    metadata, arrays = talker.contents()
    arrays["output.weight"][0, 0] = 1e6
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(QcandleError, match=r"lm_head\.weight"):
            export(folder, metadata, arrays, "F16")
        assert list(tmp_path.iterdir()) == []


def test_what_is_in_the_way_is_named_and_kept(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for folder, saying in ((tmp_path, "holds config.json"), (tmp_path / "config.json", "a file has that name")):
        with pytest.raises(QcandleError, match=saying):
            export(folder, *talker.contents())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_settings_for_generating_and_several_templates(tmp_path):
    metadata, arrays = talker.contents()
    keys = {"tokenizer.ggml.eot_token_id": 5, "general.sampling.temp": 0.5, "tokenizer.chat_template.tool_use": "tools"}
    export(tmp_path, metadata | keys | {"tokenizer.ggml.padding_token_id": 104}, arrays)
    assert keys.items() <= open_folder(tmp_path).metadata.items()
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["pad_token"] is None  # it is the letter h


@pytest.mark.parametrize(
    ("key", "value", "expected"), [("top_k", -1, {"top_k": 0, "do_sample": True}), ("temp", 0.0, {"do_sample": False})]
)
def test_sampling_that_transformers_spells_otherwise(tmp_path, key, value, expected):
    metadata, arrays = talker.contents()
    export(tmp_path, metadata | {f"general.sampling.{key}": value}, arrays)
    written = json.loads((tmp_path / "generation_config.json").read_text())
    assert {name: written[name] for name in written if not name.endswith("_token_id")} == expected


@pytest.mark.parametrize("name", ["model", "Qwen2.5-1.5B", "model.hf/", "model.gguf/"])
def test_names_that_mean_a_folder(name):
    assert _means_folder(name)


@pytest.mark.parametrize(("variant", "splitting"), [("qwen2", "qwen2"), ("qwen35moe", "qwen35")])
def test_a_warning_says_when_transformers_would_split_text_otherwise(tmp_path, recwarn, variant, splitting):
    metadata, arrays = talker.contents(variant)
    export(tmp_path / "usual", metadata | {"tokenizer.ggml.pre": splitting}, arrays)
    assert not recwarn
    export(tmp_path / "other", metadata, arrays)
    assert "PreTrainedTokenizerFast" in str(recwarn.pop().message)


def assert_same_ids(metadata):
    ours = qcandle.Tokenizer(metadata)
    theirs = tokenizers.Tokenizer.from_str(tokenizer_json(ours, 0))
    texts = [f"a{text}" if text.startswith("<s>") else text for text in TEXTS]  # qcandle would not repeat a BOS
    assert [theirs.encode(text).ids for text in texts] == [ours.encode(text, parse_special=True) for text in texts]
    assert theirs.decode(theirs.encode("hello the").ids) == "hello the"


@pytest.mark.parametrize(
    ("vocabulary", "keys"),
    [
        (talker.byte_pair_keys, {}),
        (talker.byte_pair_keys, {"ggml.pre": "llama-bpe", "ggml.normalizer.nfc": True, "ggml.merges": ["l l"]}),
        (talker.byte_pair_keys, {"qcandle.lstrip_token_ids": [262], "qcandle.rstrip_token_ids": [262]}),
        (talker.sentence_piece_keys, {}),
        (talker.sentence_piece_keys, {"ggml.add_space_prefix": False, "ggml.add_eos_token": True}),
        (talker.sentence_piece_keys, {"qcandle.space_before_space": False}),
        (talker.sentence_piece_keys, {"qcandle.space_before_space": False, "qcandle.space_after_special": False}),
        (talker.sentence_piece_keys, {"ggml.model": "gemma4", "ggml.merges": ["l l", "h e"], "ggml.bos_token_id": 1}),
    ],
)
def test_a_decoders_tokenizer_gives_the_same_ids(vocabulary, keys):
    assert_same_ids(vocabulary() | {f"tokenizer.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize("sign", [1, -1])
def test_of_two_overlapping_pieces_the_better_is_joined(sign):
    keys = talker.sentence_piece_keys()
    keys["tokenizer.ggml.tokens"].append("el")  # which competes with "he" and "ll"
    keys["tokenizer.ggml.token_type"].append(1)
    keys["tokenizer.ggml.scores"].append(sign * 1000.0)
    assert_same_ids(keys)


@pytest.mark.parametrize("make", [word_piece, unigram])
def test_an_encoders_tokenizer_gives_the_same_ids(tmp_path, make):
    make().save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(vocabulary_metadata(tmp_path, 99, Settings({}, ""), Settings({}, "")))


@pytest.mark.slow
def test_the_command_merges_and_overwrites_nothing(tmp_path, talker_path):
    up = "model.layers.1.mlp.up_proj"
    product = write_peft(tmp_path / "lora", {up: (128, 96)})[up]
    out = tmp_path / "model-0.1B"
    assert "wrote" in run("dequantize", talker_path, out, "--lora", tmp_path / "lora", "--type", "f16").stderr
    found = load_file(out / "model.safetensors")
    assert (found[f"{up}.weight"].dtype, found["model.norm.weight"].dtype) == ("f2", "f4")
    expected = qcandle.open(talker_path).tensors["blk.1.ffn_up.weight"].dequantize() + product
    np.testing.assert_allclose(found[f"{up}.weight"], expected, atol=1e-3)
    fails("dequantize", talker_path, out, saying="is there already")
    fails("dequantize", talker_path, tmp_path / "model.bin", saying="must end in", status=2)
