"""The settings of published checkpoints, which leave much to transformers' defaults, and damaged forms of them."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qcandle import QcandleError
from qcandle.convert.families import translate
from qcandle.convert.settings import Settings
from qcandle.models.families import read_config


def sizes(width, hidden, layers, heads, key_value_heads):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return dict(zip(keys, (width, hidden, layers, heads, key_value_heads), strict=True))


def pattern(kind, period, layers):
    return {"layer_types": ([kind] * (period - 1) + ["full_attention"]) * (layers // period)}


GEMMA3_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
GEMMA3_4B |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
GEMMA4_E2B = sizes(1536, 6144, 35, 8, 1) | pattern("sliding_attention", 5, 35) | {"global_head_dim": 512}
GEMMA4_E2B |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "num_global_key_value_heads": None}
GEMMA4_26B = sizes(2816, 2112, 30, 16, 8) | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
GEMMA4_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4_26B |= {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0, "sliding_window": 1024}
QWEN35_35B = sizes(2048, None, 40, 16, 2) | pattern("linear_attention", 4, 40) | {"mtp_num_hidden_layers": 1}
QWEN35_35B |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "mlp_only_layers": []}
QWEN35_35B |= {"shared_expert_intermediate_size": 512, "attn_output_gate": True, "head_dim": 256}
QWEN35_35B |= {"rope_parameters": {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25, "rope_theta": 10**7}}
PHI4_MINI = sizes(3072, 8192, 32, 24, 8) | {"partial_rotary_factor": 0.75, "sliding_window": 262144}
PHI4_MINI |= {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
PHI4_MINI |= {"rope_scaling": {"type": "longrope", "long_factor": [2] * 48, "short_factor": [1.0] * 48}}
GRANITE4 = sizes(1536, 512, 40, 12, 4) | {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4}
GRANITE4 |= {"num_local_experts": 64, "num_experts_per_tok": 6, "mamba_n_heads": 48, "mamba_d_state": 128}
BGE_RERANKER = sizes(1024, 4096, 24, 16, None) | {"max_position_embeddings": 8194, "id2label": {"0": "LABEL_0"}}
BGE_RERANKER |= {"architectures": ["XLMRobertaForSequenceClassification"], "pad_token_id": 1, "type_vocab_size": 1}

PUBLISHED = [  # the type, its settings, something of the model that they give, and what that is
    ("gemma3_text", GEMMA3_4B, lambda model: (model.heads[:3], model.layers[5].rope.base), ((8, 4, 256), 1e6)),
    ("gemma3_text", GEMMA3_4B, lambda model: [layer.window for layer in model.layers[4:7]], [1024, None, 1024]),
    ("gemma4_text", GEMMA4_E2B, lambda model: [layer.memory_of for layer in model.layers[-2:]], [13, 14]),
    ("gemma4_text", GEMMA4_26B, lambda model: [x.heads[:3] for x in model.layers[4:6]], [(16, 8, 256), (16, 2, 512)]),
    ("qwen3_5_moe_text", QWEN35_35B, lambda model: (len(model.layers), model.layers[3].rope.dimensions), (40, 64)),
    (
        "phi3",
        PHI4_MINI,
        lambda model: (model.layers[0].window, round(model.layers[0].rope.magnitude, 4)),
        (None, 1.1902),
    ),
    ("granitemoehybrid", GRANITE4, lambda model: (model.scan, model.layers[5].rope), ((1, 128, 48, 64), None)),
    ("xlm-roberta", BGE_RERANKER, lambda model: model.context_length, 8192),
]


def translated(model_type, values):
    config = values | {"model_type": model_type}
    if model_type.endswith("_text"):
        config = {"model_type": model_type.removesuffix("_text"), "text_config": config}
    return translate(Settings(config, "config.json: "))


@pytest.mark.parametrize(("model_type", "values", "look", "expected"), PUBLISHED)
def test_they_give_the_published_model(model_type, values, look, expected):
    assert look(read_config(translated(model_type, values).metadata())) == expected


_SCALARS = st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.sampled_from([1 << 30, 10**40, "0", "x"])
_JSON = st.recursive(
    _SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("01x"), inner), max_leaves=3
)


@settings(max_examples=150)
@given(st.sampled_from(PUBLISHED), st.data())
def test_any_value_of_a_setting_is_taken_or_explained(published, data):
    model_type, values, *_ = published
    key = data.draw(st.sampled_from([*values, "per_layer_config", "rope_parameters", "max_position_embeddings"]))
    with suppress(QcandleError):
        assert translated(model_type, values | {key: data.draw(_JSON)}).keys["block_count"] > 0
