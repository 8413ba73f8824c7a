"""What each tiny model has: its architecture, its keys, and the features that decide its tensors."""

HIDDEN = 80

_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 256}
_SHARPENED = {**_YARN, "attention.temperature_scale": 0.5, "rope.scaling.yarn_log_multiplier": 0.7}
_EXPERTS = {"expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": HIDDEN}
_SHARED = {**_EXPERTS, "expert_shared_feed_forward_length": HIDDEN}
_SIGMOID = {**_EXPERTS, "expert_gating_func": 2}
_GRANITE = {"embedding_scale": 3.0, "attention.scale": 0.2, "residual_scale": 0.7, "logit_scale": 0.8}
_QWEN3_VL = {"rope.dimension_sections": [3, 3, 2, 0], "n_deepstack_layers": 1}
_LONGROPE = {"rope.scaling.attn_factor": 1.2, "rope.dimension_count": 6}
_QWEN35_ROPE = {"rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0]}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
_DELTA = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 96,
    "ssm.state_size": 16,
    "ssm.time_step_rank": 6,
    "ssm.group_count": 2,
}
_SCAN = {"ssm.conv_kernel": 4, "ssm.state_size": 10, "ssm.time_step_rank": 6, "ssm.group_count": 2}
_NEMOTRON = {**_SCAN, "attention.layer_norm_epsilon": 1e-5, "block_count": 4, "attention.head_count_kv": [0, 0, 2, 0]}
_NEMOTRON_EXPERTS = {**_NEMOTRON, **_SHARED, "expert_weights_scale": 2.5, "expert_weights_norm": True}
_GEMMA4 = {
    "attention.sliding_window": 20,
    "attention.key_length_swa": 8,
    "attention.value_length_swa": 8,
    "rope.dimension_count_swa": 8,
    "rope.freq_base": 1e6,
    "rope.freq_base_swa": 300.0,
    "final_logit_softcapping": 4.0,
}
_DEEPSEEK = {
    **_EXPERTS,
    **_YARN,
    "expert_shared_count": 1,
    "leading_dense_block_count": 1,
    "attention.head_count": 3,
    "attention.kv_lora_rank": 64,
    "attention.q_lora_rank": 40,
    "rope.dimension_count": 8,
    "rope.scaling.yarn_log_multiplier": 0.0707,
}
_LATENT = {
    "attention.head_count_kv": 1,
    "attention.key_length": 72,
    "attention.value_length": 64,
    "attention.key_length_mla": 40,
    "attention.value_length_mla": 96,
}
_LLAMA4 = {**_EXPERTS, "block_count": 4, "interleave_moe_layer_step": 2}

# name: (architecture, its keys, what its tensors have). Heads are 6, key-value heads 2, and their ratio 3.
VARIANTS = {
    "llama": ("llama", {}, "wide_heads"),
    "llama-biases-tied": ("llama", {}, "qkv_bias output_bias ffn_bias tied"),
    "llama-rope-freqs-long": ("llama", {"rope.freq_base": 500.0}, "rope_freqs"),
    "llama-linear-long": ("llama", {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, ""),
    "llama-old-linear-long": ("llama", {"rope.scale_linear": 2.0}, ""),
    "llama-yarn-long": ("llama", _YARN, "wide_heads"),
    "mixtral": ("llama", _EXPERTS, "experts"),
    "mixtral-gains": ("llama", _EXPERTS, "experts gains"),
    "llama-epsilon-gains": ("llama", {"attention.layer_norm_rms_epsilon": 0.05}, "gains qkv_bias"),
    "mistral3-long": ("mistral3", _SHARPENED, "wide_heads"),
    "smollm3": ("smollm3", {"block_count": 5}, "tied"),
    "qwen2": ("qwen2", {}, "qkv_bias"),
    "qwen3": ("qwen3", {}, "wide_heads qk_norm tied"),
    "qwen3moe": ("qwen3moe", _EXPERTS, "wide_heads qk_norm experts"),
    "qwen35": (
        "qwen35",
        {**_DELTA, **_QWEN35_ROPE, "block_count": 4, "full_attention_interval": 2},
        "wide_heads qk_norm delta",
    ),
    "qwen35-epsilon": (
        "qwen35",
        {**_DELTA, **_QWEN35_ROPE, "full_attention_interval": 2, "attention.layer_norm_rms_epsilon": 0.05},
        "wide_heads qk_norm delta",
    ),
    "gemma2": ("gemma2", {**_CAPS, "attention.sliding_window": 20}, "wide_heads post_norms tied"),
    "gemma3": (
        "gemma3",
        {"block_count": 6, "attention.sliding_window": 20, "rope.freq_base": 1e6, "rope.scaling.factor": 8.0},
        "wide_heads qk_norm post_norms tied",
    ),
    "gemma3-keys": (
        "gemma3",
        {
            "block_count": 3,
            "attention.sliding_window": 20,
            "attention.sliding_window_pattern": [False, True, False],
            "rope.freq_base_swa": 300.0,
            "final_logit_softcapping": 4.0,
            "attention.layer_norm_rms_epsilon": 0.05,
        },
        "wide_heads qk_norm post_norms tied",
    ),
    "gemma2-27b": ("gemma2", {**_CAPS, "block_count": 46}, "wide_heads post_norms tied"),
    "gemma3-27b": ("gemma3", {"block_count": 62, "attention.sliding_window": 20}, "wide_heads qk_norm post_norms tied"),
    "phi2": (
        "phi2",
        {"rope.dimension_count": 4},
        "layer_norm parallel no_gate qkv_bias output_bias ffn_bias head_bias",
    ),
    "phi3": ("phi3", {**_LONGROPE, "rope.scaling.original_context_length": 4096}, "fused_qkv fused_gate longrope"),
    "phi3-long": ("phi3", {**_LONGROPE, "rope.scaling.original_context_length": 256}, "fused_qkv fused_gate longrope"),
    "glm4": ("glm4", {"rope.dimension_count": 8}, "wide_heads qkv_bias post_norms fused_gate"),
    "glm4-sections": ("glm4", _QWEN35_ROPE, "wide_heads qkv_bias post_norms fused_gate"),
    "lfm2-window": (
        "lfm2",
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3, "attention.sliding_window": 20},
        "qk_norm convolution tied",
    ),
    "lfm2": (
        "lfm2",
        {"block_count": 3, "attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3},
        "qk_norm convolution tied",
    ),
    "qwen2vl": (  # llama.cpp reads no epsilon for it, and takes 0
        "qwen2vl",
        {"rope.dimension_sections": [2, 1, 1, 0], "attention.layer_norm_rms_epsilon": 1e-12},
        "qkv_bias tied",
    ),
    "qwen2moe": ("qwen2moe", _SHARED, "qkv_bias experts shared shared_gate"),
    "qwen3vl": ("qwen3vl", _QWEN3_VL, "wide_heads qk_norm tied"),
    "qwen3vlmoe": ("qwen3vlmoe", _EXPERTS | _QWEN3_VL, "wide_heads qk_norm experts"),
    "qwen35moe": (
        "qwen35moe",
        {**_DELTA, **_QWEN35_ROPE, **_SHARED, "full_attention_interval": 2},
        "wide_heads qk_norm delta experts fused_experts shared shared_gate",
    ),
    "gemma": ("gemma", {"attention.head_count_kv": 1}, "wide_heads tied"),
    "glm4moe": (
        "glm4moe",
        {**_SIGMOID, "expert_shared_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True}
        | {"leading_dense_block_count": 1, "block_count": 3, "rope.dimension_count": 8},
        "wide_heads qkv_bias qk_norm experts expert_bias shared late_norm",
    ),
    "glm4moe-air": (
        "glm4moe",
        {**_EXPERTS, "expert_shared_count": 1},
        "wide_heads experts expert_bias shared late_norm",
    ),
    "lfm2moe": (
        "lfm2moe",
        {**_SIGMOID, "attention.head_count_kv": [0, 2], "shortconv.l_cache": 3, "leading_dense_block_count": 1},
        "qk_norm convolution tied experts expert_bias",
    ),
    "minimax-m2": ("minimax-m2", {**_SIGMOID, "rope.dimension_count": 8}, "wide_heads row_norm experts expert_bias"),
    "granite": ("granite", _GRANITE, "tied"),
    "granite-no-rope": ("granite", {**_GRANITE, "rope.scaling.finetuned": False}, "tied"),
    "granitemoe": ("granitemoe", _GRANITE | _SHARED, "tied experts shared"),
    "olmo2": ("olmo2", {}, "row_norm post_norms no_pre_norms"),
    "olmo3-long": (
        "olmo2",
        {**_YARN, "block_count": 4, "attention.sliding_window": 20},
        "row_norm post_norms no_pre_norms",
    ),
    "olmoe": ("olmoe", {**_EXPERTS, "attention.head_count_kv": 6}, "row_norm experts"),
    "starcoder2": ("starcoder2", {}, "layer_norm no_gate qkv_bias output_bias ffn_bias tied"),
    "command-r": ("command-r", {"logit_scale": 0.6}, "layer_norm no_norm_bias parallel tied"),
    "cohere2": (
        "cohere2",
        {"logit_scale": 0.6, "block_count": 4, "attention.sliding_window": 20},
        "layer_norm no_norm_bias parallel tied",
    ),
    "hunyuan-dense": ("hunyuan-dense", {"rope.scaling.alpha": 50.0}, "wide_heads qk_norm tied"),
    "seed_oss": ("seed_oss", {}, "wide_heads qkv_bias late_norm"),
    "qwen3next": (
        "qwen3next",
        {**_DELTA, **_SHARED, "rope.dimension_count": 8, "full_attention_interval": 2},
        "wide_heads qk_norm delta by_key_head experts shared shared_gate",
    ),
    "qwen3next-old": (
        "qwen3next",
        {**_DELTA, **_SHARED, "rope.dimension_count": 8, "full_attention_interval": 2},
        "wide_heads qk_norm delta by_key_head one_matrix experts shared shared_gate",
    ),
    "gemma4": (
        "gemma4",
        {**_GEMMA4, "block_count": 4, "attention.sliding_window_pattern": [True, False, True, False]}
        | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 12},
        "wide_heads tied soft_heads",
    ),
    "gemma4-experts": (
        "gemma4",
        {**_GEMMA4, **_EXPERTS, "attention.sliding_window_pattern": [True, False], "attention.head_count_kv": [2, 1]}
        | {"attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0},
        "wide_heads tied soft_heads experts keys_as_values",
    ),
    "gpt-oss": (
        "gpt-oss",
        {
            **_EXPERTS,
            **_YARN,
            "attention.sliding_window": 20,
            "rope.scaling.yarn_truncate": True,
        },  # as llama.cpp has it
        "wide_heads qkv_bias output_bias sinks experts biased_experts late_norm",
    ),
    "deepseek2": (
        "deepseek2",
        {**_DEEPSEEK, **_LATENT, **_SIGMOID, "expert_weights_scale": 2.5, "expert_weights_norm": True}
        | {"expert_group_count": 2, "expert_group_used_count": 1}
        | {"attention.temperature_scale": 0.5, "attention.temperature_length": 100},
        "latent experts expert_bias shared",
    ),
    "deepseek2-old": (
        "deepseek2",
        {**_DEEPSEEK, "attention.head_count_kv": 3, "attention.key_length": 40, "attention.value_length": 96},
        "latent one_matrix experts shared",
    ),
    "deepseek2-lite-27b": (  # llama.cpp knows by the 27 layers that its queries take one product
        "deepseek2",
        {**_DEEPSEEK, **_LATENT, "block_count": 27, "attention.q_lora_rank": 0, "leading_dense_block_count": 26},
        "latent experts shared",
    ),
    "llama4": ("llama4", _LLAMA4, "rope_freqs experts shared"),
    "mamba2": (
        "mamba2",
        {**_SCAN, "attention.head_count": 0, "attention.head_count_kv": 0},
        "scan one_branch wide_heads",
    ),
    "granitehybrid": (
        "granitehybrid",
        {**_GRANITE, **_SHARED, **_SCAN, "ssm.group_count": 1, "attention.head_count_kv": [0, 2]}
        | {"rope.scaling.finetuned": False},
        "scan tied experts shared",
    ),
    "nemotron_h": ("nemotron_h", _NEMOTRON, "scan one_branch wide_heads"),
    "nemotron_h_moe": ("nemotron_h_moe", _NEMOTRON_EXPERTS, "scan one_branch wide_heads experts"),
    "nemotron_h_moe-pruned": (
        "nemotron_h_moe",
        {**_NEMOTRON_EXPERTS, "moe_latent_size": 32, "expert_used_count": [2, 3, 2, 2]},
        "scan one_branch wide_heads experts pruned",
    ),
    "gpt2": (
        "gpt2",
        {"attention.head_count_kv": 6},
        "layer_norm no_gate fused_qkv qkv_bias output_bias ffn_bias positions tied",
    ),
}

_BIASED = "layer_norm no_gate qkv_bias output_bias ffn_bias"
_UNGROUPED = {"attention.head_count_kv": 6}
_LING = {**_SHARED, "expert_shared_count": 1, "expert_weights_scale": 2.5}
_LING2 = {**_LING, **_SIGMOID, "expert_weights_norm": True, "leading_dense_block_count": 1}
# Families that have nothing of their own, but only another choice of the features above.
VARIATIONS = {
    "chatglm": ({"rope.dimension_count": 4}, "fused_qkv qkv_bias fused_gate"),
    "ernie4_5": ({}, "wide_heads tied"),
    "ernie4_5-moe": (
        {**_SHARED, "interleave_moe_layer_step": 1, "leading_dense_block_count": 1},
        "experts expert_bias shared",
    ),
    "internlm2": ({}, ""),
    "xverse": ({}, ""),
    "exaone": ({}, "rope_freqs"),
    "exaone4": ({}, "qk_norm post_norms no_pre_norms tied"),
    "pangu-embedded": ({}, "qkv_bias output_bias"),
    "qwen": (_UNGROUPED, "fused_qkv qkv_bias"),
    "arcee": ({}, "no_gate"),
    "bailingmoe": (_LING, "experts shared"),
    "bailingmoe2": (
        _LING2 | {"expert_group_count": 2, "expert_group_used_count": 1},
        "fused_qkv qk_norm experts expert_bias shared",
    ),
    "dots1": (_LING2 | _UNGROUPED, "qk_norm experts expert_bias shared"),
    "codeshell": ({}, f"{_BIASED} fused_qkv"),
    "maincoder": ({}, "qk_norm tied"),
    "minicpm": ({"logit_scale": 0.8, "residual_scale": 0.7}, "tied"),
    "nemotron": ({"rope.dimension_count": 4}, "layer_norm no_gate"),
    "jais2": (_UNGROUPED, _BIASED),
    "orion": ({}, "layer_norm"),
    "deepseek": (_LING | {"leading_dense_block_count": 1}, "experts shared"),
    "mistral4": (
        _DEEPSEEK | _LATENT | {"rope.scaling.yarn_log_multiplier": 0.1, "attention.temperature_scale": 0.0},
        "latent experts shared",
    ),
    "hunyuan-moe": (_SHARED, "qk_norm experts shared"),
    "starcoder": ({"attention.head_count_kv": 1}, f"{_BIASED} fused_qkv positions tied"),
}
VARIANTS |= {name: (name, keys, has) for name, (keys, has) in VARIATIONS.items()}
VARIANTS["exaone4-32b"] = "exaone4", {"block_count": 64, "attention.sliding_window": 20}, VARIATIONS["exaone4"][1]
