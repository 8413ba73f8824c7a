"""The expected types are those that llama.cpp's quantizer gave the same tensors."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import tiny

from qcandle.convert.recipes import FILE_TYPES, choose_types
from qcandle.tensor.qtensor import from_array

SHAPES = {  # variant, width, heads
    "dense": ("llama-rope-freqs-long", 256, 8),
    "tied, odd width": ("qwen2", 96, 6),
    "fused": ("phi3", 256, 4),
}


def contents(shape):
    variant, width, heads = SHAPES[shape]
    keys = {"block_count": 17, "embedding_length": width, "feed_forward_length": 256, "attention.head_count": heads}
    metadata, tensors = tiny.contents(variant, **keys)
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
    del expected["Q2_K_S"]  # llama.cpp makes it only with an importance matrix
    assert {recipe: signature(choose_types(recipe, stored, metadata)) for recipe in expected} == expected


if __name__ == "__main__":  # remakes recipes.json; needs llama-cpp-python, and PYTHONPATH=tests
    import tempfile

    import gguf
    import llama_cpp

    def llama_cpps(folder, shape, file_type):
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype, source = file_type, tiny.write(f"{folder}/in", *contents(shape))
        if llama_cpp.llama_model_quantize(source.encode(), f"{folder}/out".encode(), settings):
            return None
        return signature(
            {t.name: t.tensor_type.name for t in gguf.GGUFReader(f"{folder}/out").tensors if len(t.shape) > 1}
        )

    with tempfile.TemporaryDirectory() as scratch:
        found = {
            shape: {recipe: llama_cpps(scratch, shape, number) for recipe, number in FILE_TYPES.items()}
            for shape in SHAPES
        }
    Path(__file__).with_name("recipes.json").write_text(json.dumps(found, indent=1) + "\n")
