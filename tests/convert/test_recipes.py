"""The expected types are those that llama.cpp's quantizer gave the same tensors."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import tiny

import qcandle
from qcandle.convert.recipes import FILE_TYPES, choose_types
from qcandle.tensor.qtensor import from_array

SHAPES = {  # variant, width, heads
    "dense": ("llama-rope-freqs-long", 256, 8),
    "tied, odd width": ("qwen2", 96, 6),
    "fused": ("phi3", 256, 4),
    "tied, unusual tensors": ("qwen2", 256, 8),
    "experts": ("qwen3moe", 256, 4),
    "eight experts": ("mixtral", 256, 4),
    "eighty layers": ("qwen3", 256, 4),
}
WITH_IMPORTANCE = ("Q2_K_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS")  # llama.cpp insists
ONCE = "per_layer_token_embd per_layer_model_proj position_embd token_types cls cls.output dense_2"
IN_RECURRENT_LAYERS = "attn_qkv_gate ssm_conv1d ssm_norm ssm_out attn_k_b inp_gate"


def with_unusual_tensors(tensors):
    """As in a hybrid, where some layers have no feed-forward part. The quantizer takes any names."""
    recurrent = tuple(f"blk.{layer}." for layer in range(0, 17, 3))
    names = ONCE.split() + [layer + name for layer in recurrent for name in IN_RECURRENT_LAYERS.split()]
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(recurrent)}
    return kept | {f"{name}.weight": np.ones((2, 256), "f4") for name in names}


def contents(shape):
    variant, width, heads = SHAPES[shape]
    keys = {"block_count": 17, "embedding_length": width, "feed_forward_length": 256, "attention.head_count": heads}
    keys |= {"expert_count": 8} if "eight " in shape else {}
    metadata, tensors = tiny.contents(variant, **keys)
    if "unusual" in shape:
        tensors = with_unusual_tensors(tensors)
    if "eighty" in shape:
        metadata[f"{variant}.block_count"] = 80
    return metadata, {name: t for name, t in tensors.items() if name != "output.weight" or "tied" not in shape}


def signature(types):
    """Each run of equal types, for the tensors in order of their kind and then their layer."""
    ordered = [types[name] for name in sorted(types, key=lambda name: (name.split(".")[-2], len(name), name))]
    starts = [index for index, kind in enumerate(ordered) if not index or kind != ordered[index - 1]]
    return " ".join(
        f"{count}x{ordered[start]}" for start, count in zip(starts, np.diff([*starts, len(ordered)]), strict=True)
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_recipes_choose_llama_cpps_types(shape):
    expected = json.loads(Path(__file__).with_name("recipes.json").read_text())[shape]
    metadata, tensors = contents(shape)
    stored = {name: from_array(tensor) for name, tensor in tensors.items()}
    kept = {name: "F32" for name, tensor in tensors.items() if tensor.ndim > 1}
    found = {
        recipe: choose_types(recipe, stored, metadata, has_importance=recipe in WITH_IMPORTANCE)
        for recipe in FILE_TYPES
    }
    assert {recipe: signature(kept | types) for recipe, types in found.items()} == expected


if __name__ == "__main__":  # remakes recipes.json; needs llama-cpp-python, and PYTHONPATH=tests
    import tempfile

    import llama_cpp

    def llama_cpps(folder, shape, recipe):
        metadata, tensors = contents(shape)
        source = tiny.write(f"{folder}/in", metadata, {name: 0 * tensor for name, tensor in tensors.items()})
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FILE_TYPES[recipe]
        ones = np.ctypeslib.as_ctypes(np.ones(1 << 16, "f4"))
        entries = [(name.encode(), ones, t.size // t.shape[-2]) for name, t in tensors.items() if t.ndim > 1]
        importance = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
        settings.imatrix = importance if recipe in WITH_IMPORTANCE else None
        if llama_cpp.llama_model_quantize(source.encode(), f"{folder}/out".encode(), settings):
            return None
        with qcandle.open(f"{folder}/out") as file:  # gguf-py lacks Q2_0
            return signature({name: t.dtype.name for name, t in file.tensors.items() if len(t.shape) > 1})

    with tempfile.TemporaryDirectory() as scratch:
        found = {shape: {recipe: llama_cpps(scratch, shape, recipe) for recipe in FILE_TYPES} for shape in SHAPES}
    Path(__file__).with_name("recipes.json").write_text(json.dumps(found, indent=1) + "\n")
