"""The tensors of the tiny models whose blocks are unusual, as llama.cpp's converter names and shapes them."""

import numpy as np

EXPERTS = 6


def _of_layer(keys, key, layer):
    return int(np.resize(keys[key], layer + 1)[layer])


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def state_space(keys):
    width, inner, heads = keys["embedding_length"], keys["ssm.inner_size"], keys["ssm.time_step_rank"]
    groups = keys["ssm.group_count"]
    channels = inner + 2 * groups * keys["ssm.state_size"]
    shapes = _weights(ssm_in=(inner + channels + heads, width), ssm_conv1d=(channels, 4), ssm_out=(width, inner))
    shapes |= {"ssm_conv1d.bias": (channels,), "ssm_dt.bias": (heads,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}
    return shapes | _weights(ssm_norm=(groups, inner // groups))


def latent_attention(keys, has):
    width, heads, latent = keys["embedding_length"], keys["attention.head_count"], keys["attention.kv_lora_rank"]
    rotated = keys["rope.dimension_count"]
    size, value_size = (
        keys.get(f"attention.{part}_length_mla") or keys[f"attention.{part}_length"] for part in ("key", "value")
    )
    shapes = _weights(attn_kv_a_mqa=(latent + rotated, width), attn_kv_a_norm=(latent,))
    if rank := keys.get("attention.q_lora_rank"):
        shapes |= _weights(attn_q_a=(rank, width), attn_q_a_norm=(rank,), attn_q_b=(heads * size, rank))
    else:
        shapes |= _weights(attn_q=(heads * size, width))
    if "one_matrix" in has:
        shapes |= _weights(attn_kv_b=(heads * (size - rotated + value_size), latent))
    else:
        shapes |= _weights(attn_k_b=(heads, latent, size - rotated), attn_v_b=(heads, value_size, latent))
    return shapes | _weights(attn_output=(width, heads * value_size))


def nemotron_feed_forward(layer, keys, has):
    width, hidden = keys["embedding_length"], _of_layer(keys, "feed_forward_length", layer)
    if "experts" not in has:
        return _weights(ffn_up=(hidden, width), ffn_down=(width, hidden))
    narrow, hidden = keys.get("moe_latent_size", width), keys["expert_feed_forward_length"]
    experts = EXPERTS - 1 if "pruned" in has and layer == 1 else EXPERTS
    shapes = _weights(ffn_up_exps=(experts, hidden, narrow), ffn_down_exps=(experts, narrow, hidden))
    shapes |= _weights(ffn_up_shexp=(hidden, width), ffn_down_shexp=(width, hidden), ffn_gate_inp=(experts, width))
    if narrow != width:
        shapes |= _weights(ffn_latent_down=(narrow, width), ffn_latent_up=(width, narrow))
    return shapes | {"exp_probs_b.bias": (experts,)}


def gemma4_model(keys):
    size, width = keys["embedding_length_per_layer_input"], keys["embedding_length"]
    shapes = _weights(rope_freqs=(keys["attention.key_length"] // 2,))
    if size:
        rows = size * keys["block_count"]
        shapes |= _weights(per_layer_token_embd=(keys["vocab_size"], rows), per_layer_model_proj=(rows, width))
        shapes |= _weights(per_layer_proj_norm=(size,))
    return shapes


def gemma4_layer(layer, keys, has):
    width, hidden = keys["embedding_length"], _of_layer(keys, "feed_forward_length", layer)
    is_local = keys["attention.sliding_window_pattern"][layer]
    size = keys["attention.key_length_swa" if is_local else "attention.key_length"]
    queries, rows = (size * _of_layer(keys, f"attention.head_count{kind}", layer) for kind in ("", "_kv"))
    norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
    shapes = _weights(attn_q=(queries, width), attn_q_norm=(size,), attn_output=(width, queries))
    shapes |= _weights(ffn_gate=(hidden, width), ffn_up=(hidden, width), ffn_down=(width, hidden))
    if layer != keys["block_count"] - 1 or not keys["attention.shared_kv_layers"]:  # others keep theirs, unused
        shapes |= _weights(attn_k=(rows, width), attn_k_norm=(size,))
        shapes |= _weights(attn_v=(rows, width)) if is_local or "keys_as_values" not in has else {}
    if own := keys["embedding_length_per_layer_input"]:
        shapes |= _weights(inp_gate=(own, width), proj=(width, own))
        norms.append("post_norm")
    if "experts" in has:
        hidden = keys["expert_feed_forward_length"]
        shapes |= _weights(ffn_gate_up_exps=(EXPERTS, 2 * hidden, width), ffn_down_exps=(EXPERTS, width, hidden))
        shapes |= {
            "ffn_gate_inp.weight": (EXPERTS, width),
            "ffn_gate_inp.scale": (width,),
            "ffn_down_exps.scale": (EXPERTS,),
        }
        norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
    return shapes | _weights(layer_output_scale=(1,), **dict.fromkeys(norms, (width,)))
