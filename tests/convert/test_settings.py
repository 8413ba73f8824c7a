"""Each setting in config.json that changes the result is applied, or refused by its key."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import references
from support.checkpoints import converted, write_checkpoint

import qcandle
from qcandle import QcandleError
from qcandle.convert.folder import open_folder
from qcandle.models.families import read_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}
MISTRAL = {"model_type": "mistral"}
WINDOWED = {"sliding_window": 9, "use_sliding_window": True}
IDS = np.random.default_rng(0).integers(0, 256, 200).tolist()


def layers(folder, variant="llama", **config):
    write_checkpoint(folder, variant, **config)
    return read_config(open_folder(folder).metadata).layers


@pytest.mark.parametrize(
    ("variant", "config", "windows"),
    [
        ("llama", MISTRAL | {"sliding_window": 9}, [9, 9]),
        ("llama", MISTRAL | {"max_position_embeddings": 32768}, [4096, 4096]),
        ("llama", MISTRAL | {"max_position_embeddings": 32768, "sliding_window": None}, [None, None]),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 0}, [None, None]),
        ("qwen2", WINDOWED | {"max_window_layers": 1}, [None, 9]),
        ("qwen3", WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}, [9, None]),
    ],
)
def test_sliding_windows(tmp_path, variant, config, windows):
    assert [layer.window for layer in layers(tmp_path, variant, **config)] == windows


def test_yarn(tmp_path):
    scaling = YARN | {"attention_factor": 1.5, "beta_fast": 8, "beta_slow": 2, "truncate": False}
    rope = layers(tmp_path, rope_scaling=scaling)[0].rope
    plain = 10000 ** -(np.arange(8) / 8)
    turns = 175 * plain / (2 * np.pi)
    slowed = np.clip(np.log(8 / turns) / np.log(8 / 2), 0, 1)
    np.testing.assert_allclose(rope.frequencies(), plain * (1 - slowed + slowed / 4))
    assert rope.magnitude == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("config", "saying"),
    [
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": YARN}}, "rope_parameters is"),
        ({"rope_scaling": {"type": "longrope"}}, 'rope_scaling.type is "longrope"'),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": YARN | {"beta_fast": "fast"}}, "rope_scaling.beta_fast"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_theta": float("nan")}, "rope_theta is NaN"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 4}, "num_key_value_heads is 4"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"head_dim": 15}, "head_dim is 15"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        (MISTRAL | {"sliding_window": 9, "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "gpt2", "activation_function": "relu"}, "activation_function"),
        ({"model_type": "bert", "hidden_act": "relu"}, "hidden_act"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"model_type": "bert", "is_decoder": True}, "is_decoder"),
        ({"model_type": "nomic_bert", "moe_every_n_layers": 2}, "moe_every_n_layers"),
        ({"model_type": "nomic_bert", "rotary_emb_fraction": 0}, "rotary_emb_fraction"),
        ({"model_type": "gemma3", "text_config": {"model_type": "llama"}}, "text_config.model_type"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "rope_parameters": YARN}, "rope_parameters"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text", "per_layer_config": {"0": {"head_dim": 32}}}, "per_layer_config"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ({"model_type": "phi3", "rope_scaling": {"type": "su", "long_factor": [1]}}, "rope_scaling.long_factor"),
        ({"model_type": "qwen3_moe"}, "norm_topk_prob is false"),
        ({"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "qwen3_5_text", "linear_value_head_dim": 64}, "linear_value_head_dim"),
        ({"model_type": "granitemoe", "num_local_experts": 2, "num_experts_per_tok": 3}, "num_experts_per_tok"),
    ],
)
def test_what_cannot_be_applied_is_named(tmp_path, config, saying):
    write_checkpoint(tmp_path, **config)
    with pytest.raises(QcandleError, match=f"config.json: {saying}"):
        open_folder(tmp_path)


def test_biases_that_the_config_denies_are_refused(tmp_path):
    write_checkpoint(tmp_path, "qwen2", model_type="llama", attention_bias=False)
    with pytest.raises(QcandleError, match="attention_bias"):
        open_folder(tmp_path)


def test_an_untied_checkpoint_needs_its_head(tmp_path):
    write_checkpoint(tmp_path, "qwen3", tie_word_embeddings=False)
    with pytest.raises(QcandleError, match=r"no lm_head\.weight"):
        open_folder(tmp_path)


def test_a_tied_checkpoint_may_have_kept_the_head_alone(tmp_path):
    _, expected = write_checkpoint(tmp_path, "qwen3")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    found = open_folder(tmp_path).tensors
    assert found.keys() == expected.keys()
    np.testing.assert_array_equal(found["token_embd.weight"], expected["token_embd.weight"])


def test_generation_ends_at_each_of_many_ids(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [10, 11, 12, 13]}))
    assert qcandle.load(converted(tmp_path)).generate("a", max_tokens=2, sampler=lambda _: 13).finish_reason == "stop"


def divergence_from_transformers(folder):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model(torch.tensor([IDS])).logits[0].detach().numpy()
    return np.mean(references.divergences(theirs, qcandle.load(converted(folder)).context().feed(IDS, all_logits=True)))


CONFIGS = [
    ("llama", MISTRAL | {"sliding_window": 9}),
    ("qwen2", WINDOWED | {"max_window_layers": 1}),
    ("qwen3", WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.4}}),
    ("qwen2", {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.1}}),
    ("llama", {"rope_scaling": YARN | {"truncate": False}}),
    ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "rope_theta": 500.0}}),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    ("llama", {"rope_scaling": YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "config"), CONFIGS)
def test_logits_are_transformers(tmp_path, variant, config):
    write_checkpoint(tmp_path, variant, **config)
    assert divergence_from_transformers(tmp_path) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("config", [{"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_weights": False}])
def test_gpt2s_ways_to_scale_attention(tmp_path, config):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    write_checkpoint(tmp_path)
    sizes = {"n_layer": 3, "n_embd": 64, "n_head": 4, "vocab_size": 263, "initializer_range": 0.1}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **config))
    for block in model.transformer.h:
        torch.nn.init.normal_(block.attn.c_attn.bias, std=0.5)
    model.save_pretrained(tmp_path)
    assert divergence_from_transformers(tmp_path) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "config"), CONFIGS)
def test_llama_cpp_runs_what_is_written(tmp_path, variant, config):
    llama_cpp = pytest.importorskip("llama_cpp")
    write_checkpoint(tmp_path, variant, **config)
    path = converted(tmp_path)
    theirs = llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    theirs.eval(IDS[:1])
    ours = qcandle.load(path).context().feed(IDS[:1], all_logits=True)
    assert references.divergences(theirs.scores[:1], ours).max() < 1e-3
