"""Gemma 4: two kinds of layer with their own heads, and perhaps experts, shared caches or inputs to each layer."""

from typing import Any

from qcandle.convert.families import experts, gemma, parts
from qcandle.convert.rotary import translate_proportional_rope
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Edit, Translation, add, drop, unchanged

_NAMES = gemma.NAMES | {
    "layer_scalar": "layer_output_scale.weight",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_EXPERTS = {
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def _global_layer(config: Settings, is_local: list[bool]) -> Settings:
    """The config as a layer without a window sees it. Newer configs list each such layer's own settings."""
    if "per_layer_config" not in config.values:
        own = {"head_dim": config.count("global_head_dim", 512)}
        if config.get("attention_k_eq_v", bool, False):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads", None)
    else:
        section = config.section("per_layer_config")
        listed = {layer.lstrip("0") or "0": section.get(layer, dict, {}) for layer in section.values}
        each = [listed.get(str(layer), {}) for layer in range(len(is_local))]
        own = each[-1]
        is_regular = each == [{} if flag else own for flag in is_local]
        if not is_regular or not own.keys() <= {"head_dim", "num_key_value_heads"}:
            raise config.refusal("per_layer_config", f"but can only give all {parts.FULL} layers the same heads")
    return Settings(own, config.place).with_defaults(**config.values)


def _heads(local: dict[str, Any], full: dict[str, Any], is_local: list[bool]) -> dict[str, Any]:
    local_size = local["attention.key_length"]
    size = full["attention.key_length"]
    return {
        "attention.head_count_kv": [(local if flag else full)["attention.head_count_kv"] for flag in is_local],
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.key_length_swa": local_size,
        "attention.value_length_swa": local_size,
        "rope.dimension_count_swa": local_size,
    }


def _sharing_caches(translation: Translation, config: Settings, is_local: list[bool]) -> Translation:
    """The last layers read the caches of earlier ones. A checkpoint may still hold weights for their own."""
    shared = config.count("num_kv_shared_layers", 0, least=0, most=len(is_local) - 1)
    first = len(is_local) - shared
    if shared and set(is_local[:first]) != set(is_local):
        raise config.refusal("num_kv_shared_layers", "which leaves a kind of layer with no cache to read")
    keys: dict[str, Any] = {"attention.shared_kv_layers": shared}
    if config.get("use_double_wide_mlp", bool, False):
        rows = config.count("intermediate_size")
        keys["feed_forward_length"] = [rows] * first + [2 * rows] * shared
    layers = "|".join(map(str, range(first, len(is_local))))
    return translation.extended(keys, edits=[drop(rf"^blk\.({layers})\.attn_(k|v|k_norm)\.")])


def gemma4(config: Settings) -> Translation:
    config = gemma.with_usual_settings(config).with_defaults(sliding_window=512, hidden_size_per_layer_input=256)
    if not config.values.get("rope_parameters"):
        usual = {parts.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
        config = config.with_defaults(rope_parameters=usual)
    is_local = parts.layers_of(parts.SLIDING, config, parts.all_but_every(6, config))
    is_local[-1] = False  # whatever the config says, as in transformers
    full = _global_layer(config, is_local)
    rope, factors = translate_proportional_rope(gemma.ropes(config)[0], parts.head_size(full))
    keys = gemma.shared_keys(config, is_local) | _heads(parts.sizes(config), parts.sizes(full), is_local) | rope
    keys["embedding_length_per_layer_input"] = config.count("hidden_size_per_layer_input", least=0)
    translation = Translation("gemma4", keys, _NAMES, [add(factors)], is_tied=True)
    if config.get("enable_moe_block", bool, False):
        config = config.with_defaults(moe_intermediate_size=config.values.get("expert_intermediate_size"))
        counts = experts.counts(config, "num_experts", "top_k_experts")
        counts["expert_feed_forward_length"] = config.count("moe_intermediate_size")
        names = _EXPERTS | experts.names("experts")
        either_way = Edit(unchanged, experts.split_gates("_exps").undo)  # GGUF may have the gates apart, or not
        translation = translation.extended(counts, names, [experts.stack(counts["expert_count"]), either_way])
    return _sharing_caches(translation, config, is_local)


def gemma4_unified(config: Settings) -> Translation:
    usual = {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "max_position_embeddings": 262144}
    return gemma4(config.with_defaults(**usual))
