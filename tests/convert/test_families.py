"""A random checkpoint of each family gives transformers' logits, in qcandle and in llama.cpp."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checkpoints import converted, write_json, write_random

import qcandle
from qcandle import QcandleError
from qcandle.convert.folder import open_folder

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(3, 250, 70).tolist()
SIZES = {"vocab_size": 270, "hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 256}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LOCAL = "sliding_attention"
FULL = "full_attention"

GEMMA3 = SIZES | {"num_hidden_layers": 3, "head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 9}
GEMMA3 |= {"layer_types": [LOCAL, FULL, LOCAL], "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA3 |= {"rope_local_base_freq": 300.0}
GEMMA4 = SIZES | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 9}
GEMMA4 |= {"layer_types": [LOCAL, FULL], "hidden_size_per_layer_input": 0}
GEMMA4_SMALL = GEMMA4 | {"num_hidden_layers": 5, "layer_types": [LOCAL, LOCAL, FULL, LOCAL, FULL]}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 270}
GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = GEMMA4 | KEYS_AS_VALUES | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 64}
LONG_ROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3, 2, 3], "long_factor": [1, 2, 4, 6, 9, 20]}
PHI4_MINI = SIZES | {"partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN3_EXPERTS = SIZES | EXPERTS | {"head_dim": 32, "norm_topk_prob": True}
QWEN35 = SIZES | {"num_hidden_layers": 3, "layer_types": ["linear_attention", FULL, "linear_attention"], "head_dim": 32}
QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
QWEN35 |= {"linear_value_head_dim": 16, "rope_parameters": {"rope_theta": 500.0, "mrope_section": [2, 1, 1]}}
QWEN35_EXPERTS = QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 32}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
GRANITE = SIZES | {"embedding_multiplier": 12.0, "attention_multiplier": 0.4, "residual_multiplier": 0.7}
GRANITE |= {"logits_scaling": 3.0}
GRANITE_EXPERTS = GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2, "tie_word_embeddings": True}
GRANITE4 = GRANITE | {"num_local_experts": 0, "shared_intermediate_size": 64, "position_embedding_type": "rope"}
GRANITE4 |= {"layer_types": ["attention"] * 2, "mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 16}
HYBRID = GRANITE4 | GRANITE_EXPERTS | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
AS_IN_MEMORY = {"save_original_format": False}

CHECKPOINTS = {  # the class, its settings, and how it is saved
    "gemma3": ("Gemma3ForCausalLM", GEMMA3 | {"final_logit_softcapping": 3.0}, {}),
    "gemma3 with vision": ("Gemma3ForConditionalGeneration", {"text_config": GEMMA3, "vision_config": VISION}, {}),
    "gemma4 with vision": (
        "Gemma4ForConditionalGeneration",
        {"text_config": GEMMA4_SMALL, "vision_config": VISION},
        {},
    ),
    "gemma4 with experts": ("Gemma4ForCausalLM", GEMMA4_EXPERTS, {}),
    "gemma4 unified": ("Gemma4UnifiedForConditionalGeneration", {"text_config": GEMMA4 | KEYS_AS_VALUES}, {}),
    "phi3": ("Phi3ForCausalLM", SIZES, {}),
    "phi3 with a window": ("Phi3ForCausalLM", SIZES | {"sliding_window": 9}, {}),
    "phi4-mini, long": ("Phi3ForCausalLM", PHI4_MINI | {"original_max_position_embeddings": 64}, {}),
    "phi4-mini, short": ("Phi3ForCausalLM", PHI4_MINI | {"max_position_embeddings": 16384}, {}),
    "qwen3 with experts apart": ("Qwen3MoeForCausalLM", QWEN3_EXPERTS, {"max_shard_size": "300KB"}),
    "qwen3 with experts in one": ("Qwen3MoeForCausalLM", QWEN3_EXPERTS, AS_IN_MEMORY),
    "qwen35": ("Qwen3_5ForCausalLM", QWEN35, {}),
    "qwen35 with experts and vision": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": QWEN35_EXPERTS, "vision_config": QWEN_VISION},
        AS_IN_MEMORY,
    ),
    "granite4": ("GraniteMoeHybridForCausalLM", GRANITE4, {}),
    "granite4 hybrid": ("GraniteMoeHybridForCausalLM", HYBRID, {}),
    "granite4 hybrid in groups": (
        "GraniteMoeHybridForCausalLM",
        HYBRID | {"num_local_experts": 0, "mamba_n_groups": 2},
        {},
    ),
    "granite": ("GraniteForCausalLM", GRANITE | {"attention_bias": True, "mlp_bias": True}, {}),
    "granite with experts": ("GraniteMoeForCausalLM", GRANITE_EXPERTS, AS_IN_MEMORY),
    "granite with a shared expert": (
        "GraniteMoeSharedForCausalLM",
        GRANITE_EXPERTS | {"shared_intermediate_size": 64},
        {},
    ),
}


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
