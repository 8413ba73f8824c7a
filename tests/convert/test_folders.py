import numpy as np
import pytest
from support import tiny
from support.checkpoints import write_checkpoint

import qcandle
from qcandle import QcandleError
from qcandle.convert.folder import open_folder
from qcandle.convert.sources import open_source
from qcandle.progress import silent

MESSAGES = [{"role": "user", "content": "hello w<think>"}]


@pytest.fixture(autouse=True)
def conversions(tmp_path, monkeypatch):
    monkeypatch.setattr("qcandle.convert.sources.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "converted"


@pytest.mark.parametrize("variant", ["llama", "qwen2", "qwen3"])
def test_a_folder_becomes_the_q8_0_file_that_gguf_py_would_write(tmp_path, variant):
    expected = qcandle.load(tiny.write(tmp_path / "m", *write_checkpoint(tmp_path / "hf", variant), matrices="Q8_0"))
    converted = qcandle.load(tmp_path / "hf")
    assert converted.generate(MESSAGES, max_tokens=9, seed=0, logprobs=1) == expected.generate(
        MESSAGES, max_tokens=9, seed=0, logprobs=1
    )


def test_it_is_converted_once_and_again_when_it_changes(tmp_path, conversions):
    stages = []
    for theta in (100, None, 2000):
        if theta:
            write_checkpoint(tmp_path / "hf", rope_theta=theta)
        stages.append(set())
        model = qcandle.load(tmp_path / "hf", progress=lambda stage, *_: stages[-1].add(stage))
    assert ["convert" in seen for seen in stages] == [True, False, True]
    assert (model.metadata["llama.rope.freq_base"], len(list(conversions.iterdir()))) == (2000, 2)


def test_a_gguf_file_in_the_folder_does_not_stand_in_for_the_originals(tmp_path):
    tiny.write(tmp_path / "hf/small.gguf", *write_checkpoint(tmp_path / "hf"), matrices="Q4_0")
    assert open_source(tmp_path / "hf", silent).tensors["output.weight"].dtype == "BF16"


def test_llama_3s_scaling_becomes_factors(tmp_path):
    scaling = {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 400,
    }
    write_checkpoint(tmp_path, rope_scaling=scaling)
    blend = (400 / (2 * np.pi * 10000 ** (3 / 8)) - 1) / 3
    np.testing.assert_allclose(
        open_folder(tmp_path).tensors["rope_freqs.weight"],
        [1, 1, 1, 1 / ((1 - blend) / 8 + blend), 8, 8, 8, 8],
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    ("name", "content", "saying"),
    [
        ("config.json", b'{"model_type": "t5"}', "'t5' is not supported"),
        ("config.json", b'{"model_type": "llama"}', "num_attention_heads"),
        ("config.json", b"{", "not valid JSON"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", None, "neither tokenizer.json"),
        ("model.safetensors", b"12345678{", "truncated or damaged"),
        ("model.safetensors", None, "no GGUF or safetensors"),
    ],
)
def test_a_broken_folder_is_explained(tmp_path, conversions, name, content, saying):
    write_checkpoint(tmp_path / "hf")
    (tmp_path / "hf" / name).unlink()
    if content:
        (tmp_path / "hf" / name).write_bytes(content)
    with pytest.raises(QcandleError, match=saying):
        qcandle.load(tmp_path / "hf")
    assert not list(conversions.glob("*"))


CARD = """---
license: apache-2.0
base_model: me/Tiny-Base
version: 1.0
language: [en, no]
---
# Hello
"""


def test_a_converted_file_says_what_its_repository_says(tmp_path):
    write_checkpoint(folder := tmp_path / "Tiny-Chat")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 20}')
    (folder / "README.md").write_text(CARD, encoding="utf-8")
    found = qcandle.load(folder).metadata
    keys = ("name", "size_label", "license", "base_model.count", "base_model.0.name", "sampling.temp", "sampling.top_k")
    assert [found[f"general.{key}"] for key in keys] == ["Tiny Chat", "174K", "apache-2.0", 1, "Tiny Base", 0.5, 20]
    assert found["general.base_model.0.repo_url"].endswith("/me/Tiny-Base")

    (folder / "README.md").write_text("---\nlicense: [unclosed\n---\n")
    with pytest.warns(UserWarning, match="README.md cannot be read"):
        assert qcandle.load(folder).metadata["general.name"] == "Tiny Chat"


def test_a_folders_name_does_not_change_its_tokens(tmp_path):
    write_checkpoint(folder := tmp_path / "phi3-tuned")
    assert qcandle.load(folder).tokenizer.encode("<|im_end|>\n hi", parse_special=True)[-4:] == list(b"\n hi")
