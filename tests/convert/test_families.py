"""A random checkpoint of each family gives transformers' logits, in qcandle and in llama.cpp."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checkpoints import converted, write_json, write_random
from support.families import CHECKPOINTS, QWEN3_EXPERTS

import qcandle
from qcandle import QcandleError
from qcandle.convert.folder import open_folder

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(3, 250, 70).tolist()


def write(folder, name):
    """Return transformers' logits."""
    class_name, settings, options = CHECKPOINTS[name]
    model = write_random(folder, class_name, settings, **options)
    return model(pytest.importorskip("torch").tensor([IDS]), use_cache=False).logits[0].numpy()


def error(found, expected):
    """At all but the worst few positions, where rounding can choose another expert."""
    return np.quantile(np.mean((found - expected) ** 2, axis=1), 0.9) / np.mean(expected**2)


def ours(folder):
    return qcandle.load(converted(folder)).context(max_length=256).feed(IDS, all_logits=True)


def llama_cpps(folder):
    llama_cpp = pytest.importorskip("llama_cpp")
    model = llama_cpp.Llama(
        str(converted(folder)), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    model.eval(IDS)
    return model.scores[: len(IDS)]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_are_transformers(tmp_path, name):
    expected = write(tmp_path, name)
    assert error(ours(tmp_path), expected) < 1e-5


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name != "phi3 with a window"])  # which it ignores
def test_llama_cpp_gives_them_too(tmp_path, name):
    pytest.importorskip("llama_cpp")
    expected = write(tmp_path, name)
    assert error(llama_cpps(tmp_path), expected) < 1e-4


@pytest.mark.parametrize("name", ["gemma3", "gemma4 with experts", "phi4-mini, short", "granite4 hybrid"])
def test_the_older_keys_that_published_configs_have(tmp_path, name):
    """transformers saves other keys than those it was given."""
    expected = write(tmp_path, name)
    _, settings, _ = CHECKPOINTS[name]
    saved = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", settings | {"model_type": saved["model_type"]})
    assert error(ours(tmp_path), expected) < 1e-5


@pytest.mark.parametrize("run", [ours, llama_cpps])
def test_a_draft_layer_follows_the_models_own(tmp_path, run):
    expected = write(tmp_path, "qwen35 with experts and vision")
    tensors = load_file(tmp_path / "model.safetensors")
    attention = "model.language_model.layers.1."
    draft = {f"mtp.layers.0.{name.removeprefix(attention)}": t for name, t in tensors.items() if attention in name}
    draft |= {
        f"mtp.{name}.weight": np.ones(96, "f4") for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    save_file(tensors | draft | {"mtp.fc.weight": np.ones((96, 192), "f4")}, tmp_path / "model.safetensors")
    file = open_folder(tmp_path)
    assert [file.metadata[f"qwen35moe.{key}"] for key in ("block_count", "nextn_predict_layers")] == [4, 1]
    np.testing.assert_array_equal(file.tensors["blk.3.nextn.enorm.weight"], 2)
    np.testing.assert_array_equal(file.tensors["blk.3.ffn_up_exps.weight"], file.tensors["blk.1.ffn_up_exps.weight"])
    assert error(run(tmp_path), expected) < 1e-4


def test_weights_for_a_cache_that_is_shared_are_left_out(tmp_path):
    write(tmp_path, "gemma4 with vision")
    expected = open_folder(tmp_path).tensors.keys()
    tensors = load_file(tmp_path / "model.safetensors")
    idle = {name.replace("layers.1.", "layers.3."): t for name, t in tensors.items() if "layers.1.self_attn" in name}
    assert idle.keys() - tensors.keys()
    save_file(idle | tensors, tmp_path / "model.safetensors")
    assert open_folder(tmp_path).tensors.keys() == expected


def test_wrappers_may_repeat_and_hold_the_vision_tower(tmp_path):
    """As transformers 5.4 saves a fine-tuned Qwen 3.5."""
    write(tmp_path, "qwen35 with experts and vision")
    expected = open_folder(tmp_path).tensors.keys()
    nested = {
        name.replace("language_model.", "language_model." * 3).replace("visual.", "language_model.visual."): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(nested, tmp_path / "model.safetensors")
    assert open_folder(tmp_path).tensors.keys() == expected


def test_a_missing_expert_is_named(tmp_path):
    write_random(tmp_path, "Qwen3MoeForCausalLM", QWEN3_EXPERTS)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.4.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(QcandleError, match=r"blk\.1\.ffn_up_exps\.weight' are not the 5"):
        open_folder(tmp_path)
