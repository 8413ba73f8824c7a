"""Two ways for a file to say the same thing give the same logits."""

import numpy as np
import pytest
from support import tiny
from support.adapters import write_adapter

import qcandle
from qcandle import QcandleError
from qcandle.models.config import QueryKeyNorm
from qcandle.models.families import read_config


@pytest.fixture
def logits(tmp_path):
    def compute(name, tensors, **keys):
        path = tiny.write(tmp_path / name, *tiny.contents(name, **keys))
        return qcandle.load(path, tensors=tensors).context().feed(range(20), all_logits=True)

    return compute


def test_the_outputs_scale(logits):
    np.testing.assert_allclose(logits("llama", {"output.scale": [3.0]}), 3 * logits("llama", {}), rtol=1e-6)


def test_a_tied_outputs_bias(logits):
    bias = np.arange(tiny.VOCABULARY, dtype="f4")
    np.testing.assert_array_equal(logits("qwen3", {"output.bias": bias}), logits("qwen3", {}) + bias)


def test_the_delta_rules_matrices_in_pairs(logits):
    tensors, changes = tiny.contents("qwen35")[1], {}
    for joint, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        names = [f"blk.2.{part}.weight" for part in parts]
        changes |= {f"blk.2.{joint}.weight": np.vstack([tensors[name] for name in names]), **dict.fromkeys(names)}
    np.testing.assert_array_equal(logits("qwen35", changes), logits("qwen35", {}))


def test_separate_experts_of_different_types(logits):
    experts = tiny.contents("mixtral")[1]["blk.0.ffn_up_exps.weight"].astype("f2")
    types = "f2", "f4", "f8", "f2", "f2", "f2"
    apart = {f"blk.0.ffn_up.{index}.weight": experts[index].astype(types[index]) for index in range(6)}
    apart["blk.0.ffn_up_exps.weight"] = None
    np.testing.assert_array_equal(logits("mixtral", apart), logits("mixtral", {"blk.0.ffn_up_exps.weight": experts}))
    with pytest.raises(QcandleError, match=r"no tensor 'blk.0.ffn_up.2.weight'"):
        logits("mixtral", apart | {"blk.0.ffn_up.2.weight": None})


@pytest.mark.parametrize(
    ("keys", "saying"),
    [
        ({"expert_gating_func": 4}, "only softmax and sigmoid"),
        ({"expert_group_count": 4, "expert_group_used_count": 1}, "within 1 of 4 groups"),
    ],
)
def test_routing_that_is_not_supported_is_refused(logits, keys, saying):
    with pytest.raises(QcandleError, match=saying):
        logits("glm4moe", {}, **keys)


def test_qwen2vls_usual_epsilon():
    metadata = tiny.contents("qwen2vl")[0]
    del metadata["qwen2vl.attention.layer_norm_rms_epsilon"]
    assert read_config(metadata).norm_epsilon == 1e-6


def test_starcoder2_has_a_window_that_its_files_do_not_state(tmp_path):
    path = tiny.write(tmp_path / "m", *tiny.contents("starcoder2", block_count=1, context_length=16384))
    first, second = (qcandle.load(path).context() for _ in range(2))
    assert not np.array_equal(first.feed([1] + [5] * 4095), second.feed([2] + [5] * 4095))
    np.testing.assert_array_equal(first.feed([5]), second.feed([5]))


def test_gated_attention_in_one_matrix(logits):
    stored = tiny.contents("qwen35moe")[1]
    names = [f"blk.1.attn_{part}.weight" for part in "qkv"]
    joint = dict.fromkeys(names) | {"blk.1.attn_qkv.weight": np.vstack([stored[name] for name in names])}
    np.testing.assert_array_equal(logits("qwen35moe", joint), logits("qwen35moe", {}))


def test_a_bias_of_one_row_and_scales_for_an_fp8_cache(logits):
    bias = "blk.1.exp_probs_b.bias"
    changes = {bias: tiny.contents("ernie4_5-moe")[1][bias][None]}
    changes |= {f"blk.0.attn_{part}.{part}_scale": np.float32([3]) for part in "kv"}
    np.testing.assert_array_equal(logits("ernie4_5-moe", changes), logits("ernie4_5-moe", {}))


def config_without(name, *missing, **changes):
    metadata = tiny.contents(name)[0]
    metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in changes.items()}
    return read_config({key: value for key, value in metadata.items() if not key.endswith(missing)})


def test_what_published_models_do_and_their_files_leave_out():
    assert config_without("mistral4", "temperature_scale").query_sharpening == 0.1
    assert config_without("llama4", expert_count=128).query_key_norm is QueryKeyNorm.NOTHING
    plain = config_without("llama4", **{"attention.sliding_window": 0})
    assert all(layer.rope and not layer.window for layer in plain.layers)
    assert config_without("deepseek2", "gating_func").expert_gating == "softmax"
    assert config_without("deepseek2", "gating_func", block_count=47, vocab_size=154880).expert_gating == "sigmoid"
    minicpm = config_without("minicpm", "logit_scale", "residual_scale", block_count=4)
    assert (minicpm.logit_scale, minicpm.branch_scale) == pytest.approx((256 / tiny.WIDTH, 0.7))


def test_llama4s_settings_can_be_changed():
    keys = {"sliding_window": 20, "temperature_scale": 0.5, "temperature_length": 30}
    config = config_without("llama4", **{f"attention.{key}": value for key, value in keys.items()})
    assert (config.layers[0].window, config.query_sharpening, config.original_length) == (20, 0.5, 30)


def test_gemma4s_attention_in_one_matrix(logits):
    stored = tiny.contents("gemma4")[1]
    changes = {}
    for layer in (0, 2):  # the second shares the first one's cache
        names = [f"blk.{layer}.attn_{part}.weight" for part in "qkv"]
        changes |= dict.fromkeys(names) | {f"blk.{layer}.attn_qkv.weight": np.vstack([stored[name] for name in names])}
    np.testing.assert_array_equal(logits("gemma4", changes), logits("gemma4", {}))


def test_an_adapter_may_change_the_keys_of_a_layer_that_shares_a_cache(tmp_path):
    metadata, tensors = tiny.contents("gemma4")
    path = tiny.write(tmp_path / "m", metadata, tensors)
    adapter = write_adapter(tmp_path / "a", {"blk.2.attn_k.weight": tensors["blk.2.attn_k.weight"]}, 4, "gemma4")[0]
    adapted, plain = (qcandle.load(path, adapters=given).context().feed([1, 2]) for given in ({adapter: 1.0}, None))
    np.testing.assert_array_equal(adapted, plain)


def test_a_full_cache_counts_windows_and_shared_layers_once():
    local, whole = 2 * 8 * 2 * 2, 2 * 16 * 2 * 2  # heads, their size, a key and a value, and float16
    assert config_without("gemma4").cache_bytes(1000) == 20 * local + 1000 * whole
