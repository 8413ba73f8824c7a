"""Gemma 3, and EmbeddingGemma, which is one whose tokens see both ways."""

from typing import Any

from qcandle.convert.families import parts
from qcandle.convert.rotary import translate_rope
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation, change_values

NAMES = parts.NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LAYERS_OF_27B = 62


def with_usual_settings(config: Settings) -> Settings:
    """Published configs leave out whatever equals transformers' default."""
    config.only("hidden_activation", parts.TANH_GELUS)
    config.only("attention_bias", [False])
    config.only("attn_logit_softcapping", [])
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    return config.with_defaults(**heads, max_position_embeddings=131072)


def ropes(config: Settings) -> tuple[Settings, Settings]:
    """Of the layers that see all the text, and of those with a window. Older configs spread these over other keys."""
    each = config.section("rope_parameters")
    if each.values and each.values.keys().isdisjoint({parts.FULL, parts.SLIDING}):
        raise config.refusal("rope_parameters", f"but must have sections for {parts.FULL} and {parts.SLIDING}")
    full = config.section("rope_scaling") if config.values.get("rope_scaling") else each.section(parts.FULL)
    full = full.with_defaults(**each.section(parts.FULL).values)
    full = full.with_defaults(rope_theta=config.number("rope_theta", 1e6))
    return full, each.section(parts.SLIDING).with_defaults(rope_theta=config.number("rope_local_base_freq", 1e4))


def shared_keys(config: Settings, is_local: list[bool]) -> dict[str, Any]:
    _, local = ropes(config)
    local_keys, _ = translate_rope(config, parts.head_size(config), local, kinds=["default"])
    keys = parts.sizes(config) | {"rope.freq_base_swa": local_keys["rope.freq_base"]}
    keys |= {"attention.sliding_window": config.count("sliding_window"), "attention.sliding_window_pattern": is_local}
    return keys | {"final_logit_softcapping": config.number("final_logit_softcapping", 0.0)}  # or readers assume one


def gemma3(config: Settings) -> Translation:
    config = with_usual_settings(config).with_defaults(sliding_window=4096)
    period = config.count("sliding_window_pattern", 6)
    keys = shared_keys(config, parts.layers_of(parts.SLIDING, config, parts.all_but_every(period, config)))
    size = parts.head_size(config)
    keys |= translate_rope(config, size, ropes(config)[0], kinds=["default", "linear", "yarn"])[0]
    is_encoder = config.get("use_bidirectional_attention", bool, False)
    if is_encoder:
        keys["attention.causal"] = False
    elif keys["block_count"] == _LAYERS_OF_27B:
        size = keys["embedding_length"] // keys["attention.head_count"]
    # GGUF has no key for the scale of the queries: readers assume that size. Their norm makes up any difference.
    factor = (size / config.number("query_pre_attn_scalar", 256)) ** 0.5
    rescale = change_values(r"\.attn_q_norm\.", lambda gains: gains * factor, lambda gains: gains / factor)
    edits = [parts.add_one(r"norm\.weight"), rescale]
    return Translation("gemma-embedding" if is_encoder else "gemma3", keys, NAMES, edits, is_tied=True)
