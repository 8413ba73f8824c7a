"""Tiny random models of every family, written with gguf-py. Weights are large, so that every feature shows."""

import zlib

import gguf
import numpy as np

from support import blocks
from support.variants import HIDDEN, VARIANTS

WIDTH, VOCABULARY, POSITIONS, LONG_POSITIONS = 48, 64, 300, 2100


def token_ids(name):
    return (
        np.random.RandomState(1).randint(0, VOCABULARY, LONG_POSITIONS if name.endswith("long") else POSITIONS).tolist()
    )


def kept_positions(name):
    return np.linspace(0, len(token_ids(name)) - 1, 24).astype(int)


def _mixer_shapes(layer, keys, has, width):
    size, kv_heads = keys["attention.key_length"], np.resize(keys["attention.head_count_kv"], layer + 1)[layer]
    if "convolution" in has and not kv_heads:
        shapes = {"in_proj": (3 * width, width), "conv": (width, 3), "out_proj": (width, width)}
        return {f"shortconv.{name}.weight": shape for name, shape in shapes.items()}
    if "scan" in has and not kv_heads:
        return blocks.state_space(keys)
    if "latent" in has:
        return blocks.latent_attention(keys, has)
    if "delta" in has and layer % 2 == 0:
        matrices = {"attn_qkv": (160, width), "attn_gate": (96, width), "ssm_conv1d": (160, 4), "ssm_out": (width, 96)}
        if "one_matrix" in has:
            matrices = {"ssm_in": (256, width), "ssm_conv1d": (160, 4), "ssm_out": (width, 96)}
        matrices |= (
            {"ssm_ba": (12, width)} if "by_key_head" in has else {"ssm_alpha": (6, width), "ssm_beta": (6, width)}
        )
        matrices |= {"ssm_norm": (16,)}
        return {f"{name}.weight": shape for name, shape in matrices.items()} | {"ssm_a": (6,), "ssm_dt.bias": (6,)}
    queries = keys["attention.head_count"] * size
    rows = {"attn_q": queries * (2 if "delta" in has else 1), "attn_k": kv_heads * size, "attn_v": kv_heads * size}
    rows = {"attn_qkv": sum(rows.values())} if "fused_qkv" in has else rows
    shapes = {f"{name}.weight": (count, width) for name, count in rows.items()} | {
        "attn_output.weight": (width, queries)
    }
    shapes |= {f"{name}.bias": (count,) for name, count in rows.items() if "qkv_bias" in has}
    shapes |= {"attn_sinks.weight": (keys["attention.head_count"],)} if "sinks" in has else {}
    shapes |= {"attn_output.bias": (width,)} if "output_bias" in has else {}
    shapes |= {f"attn_{which}_norm.weight": (rows[f"attn_{which}"],) for which in "qk" if "row_norm" in has}
    return shapes | {f"attn_{which}_norm.weight": (size,) for which in "qk" if "qk_norm" in has}


def _feed_forward_shapes(has, width, hidden):
    matrices = {"ffn_up": (hidden * (2 if "fused_gate" in has else 1), width), "ffn_down": (width, hidden)}
    matrices |= {} if has & {"no_gate", "fused_gate"} else {"ffn_gate": (hidden, width)}
    if "experts" in has:
        shapes = {f"{name}_shexp.weight": shape for name, shape in matrices.items() if "shared" in has}
        shapes |= {"ffn_gate_inp_shexp.weight": (width,)} if "shared_gate" in has else {}
        shapes |= {"exp_probs_b.bias": (6,)} if "expert_bias" in has else {}
        if "fused_experts" in has:
            matrices = {"ffn_gate_up": (2 * hidden, width), "ffn_down": (width, hidden)}
        shapes |= {f"{name}_exps.weight": (6, *shape) for name, shape in matrices.items()}
        if "biased_experts" in has:
            shapes |= {f"{name}_exps.bias": (6, shape[0]) for name, shape in matrices.items()} | {
                "ffn_gate_inp.bias": (6,)
            }
        return shapes | {"ffn_gate_inp.weight": (6, width)}
    shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    return shapes | {f"{name}.bias": shape[:1] for name, shape in matrices.items() if "ffn_bias" in has}


def _gain_shapes(shapes):
    """NVFP4 conversions have a `scale` and an `input_scale` for each matrix, or each expert."""
    matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1 and "gate_inp" not in name}
    return {
        name.replace("weight", part): shape[:-2] or (1,)
        for name, shape in matrices.items()
        for part in ("scale", "input_scale")
    }


def _shapes(keys, has):
    width, vocabulary = keys["embedding_length"], keys["vocab_size"]

    def norm(name):
        has_bias = "layer_norm" in has and "no_norm_bias" not in has
        return {f"{name}.{part}": (width,) for part in (("weight", "bias") if has_bias else ("weight",))}

    shapes = {"token_embd.weight": (vocabulary, width)} | norm(
        "token_embd_norm" if "convolution" in has else "output_norm"
    )
    optional = {
        "rope_freqs": {"rope_freqs.weight": (keys["attention.key_length"] // 2,)},
        "longrope": {"rope_factors_long.weight": (3,), "rope_factors_short.weight": (3,)},
        "positions": {"position_embd.weight": (keys["context_length"], width)},
        "head_bias": {"output.bias": (vocabulary,)},
    }
    shapes |= {name: shape for feature in sorted(has) for name, shape in optional.get(feature, {}).items()}
    shapes |= {} if "tied" in has else {"output.weight": (vocabulary, width)}
    shapes |= blocks.gemma4_model(keys) if "attention.shared_kv_layers" in keys else {}

    def of_layer(layer):
        if "attention.shared_kv_layers" in keys:
            return blocks.gemma4_layer(layer, keys, has)
        if "one_branch" in has:
            is_mixer = not keys["feed_forward_length"][layer]
            own = _mixer_shapes(layer, keys, has, width) if is_mixer else blocks.nemotron_feed_forward(layer, keys, has)
            return own | norm("attn_norm")
        is_dense = layer < keys.get("leading_dense_block_count", 0) or (layer + 1) % keys.get(
            "interleave_moe_layer_step", 1
        )
        own = _mixer_shapes(layer, keys, has, width)
        own |= _feed_forward_shapes(has - {"experts"} if is_dense else has, width, keys["feed_forward_length"])
        if "no_pre_norms" not in has:
            own |= norm("attn_norm")
            own |= (
                {} if "parallel" in has else norm("post_attention_norm" if has & {"delta", "late_norm"} else "ffn_norm")
            )
        own |= norm("post_attention_norm") | norm("post_ffw_norm") if "post_norms" in has else {}
        return own | (_gain_shapes(own) if "gains" in has else {})

    return shapes | {
        f"blk.{n}.{name}": shape for n in range(keys["block_count"]) for name, shape in of_layer(n).items()
    }


def _random(name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))  # this generator's streams are frozen
    if name.startswith("rope"):
        return random.uniform(1, 6, shape)
    if name.endswith("inp_shexp.weight"):
        return random.normal(0, shape[-1] ** -0.5, shape)
    if name.endswith("ssm_a"):
        return -random.uniform(0.05, 1, shape)
    if len(shape) == 1 or name.endswith(("ssm_d", "ssm_norm.weight", "exps.bias")):
        return random.uniform(0.5, 1.5, shape) if name.endswith(("weight", "scale")) else random.normal(0, 0.4, shape)
    return random.normal(0, 0.25 if "embd" in name else 1.2 * shape[-1] ** -0.5, shape)


def outline(name, **changes):
    """(metadata, the tensors' shapes). `changes` are to the architecture's keys."""
    architecture, own_keys, has = VARIANTS[name]
    has = set(has.split())
    keys = {"block_count": 2, "embedding_length": WIDTH, "feed_forward_length": HIDDEN, "context_length": 4096}
    keys |= {"attention.head_count": 6, "attention.head_count_kv": 2, "vocab_size": VOCABULARY}
    keys |= {"attention.layer_norm_epsilon" if "layer_norm" in has else "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= own_keys | changes
    if "scan" in has:
        keys["ssm.inner_size"] = 2 * keys["embedding_length"]
    if "one_branch" in has:  # every second layer of Nemotron's is a feed-forward network
        hidden = keys["feed_forward_length"] if architecture != "mamba2" else 0
        keys["feed_forward_length"] = [hidden if layer % 2 else 0 for layer in range(keys["block_count"])]
    size = 16 if "wide_heads" in has else keys["embedding_length"] // keys["attention.head_count"]
    keys = {"attention.key_length": size, "attention.value_length": size} | keys
    shapes = _shapes(keys, has)
    if architecture == "qwen":  # which counts the rows of the gate too
        keys["feed_forward_length"] *= 2
    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": "none"}
    return metadata | {f"{architecture}.{key}": value for key, value in keys.items()}, shapes


def contents(name, **changes):
    """(metadata, tensors)"""
    metadata, shapes = outline(name, **changes)
    has = VARIANTS[name][2].split()
    tensors = {name: _random(name, shape).astype(np.float32) for name, shape in shapes.items()}
    for key in tensors:
        if "soft_heads" in has and key.endswith("q_norm.weight"):  # in place of the scale that the scores do not get
            tensors[key] *= 0.3
        if "biased_experts" in has and key.endswith(("gate_exps.weight", "up_exps.weight")):  # so that some are clipped
            tensors[key] *= 3
        if "biased_experts" in has and key.endswith("down_exps.weight"):
            tensors[key] /= 9
    return metadata, tensors


def write(path, metadata, tensors, matrices="F32"):
    """Matrices whose rows are whole blocks get the type `matrices`."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"))
    for key, value in metadata.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, array in tensors.items():
        is_matrix = array.ndim > 1 and array.shape[-1] % 32 == 0
        kind = gguf.GGMLQuantizationType[matrices if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
