"""Tiny configs of the decoders that are converted, with awkward numbers of heads."""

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
