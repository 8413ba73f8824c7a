import json

import numpy as np
from safetensors.numpy import save_file

from support import tiny


def write_adapter(path, tensors, rank, architecture, vectors=None):
    """An update of every matrix, and what it amounts to at a scale of 1."""
    random, factors, updates = np.random.default_rng(rank), {}, {}
    for name, (rows, columns) in ((name, t.shape) for name, t in tensors.items() if t.ndim == 2):
        a, b = (random.normal(0, 0.1, shape).astype(np.float32) for shape in ((rank, columns), (rows, rank)))
        updates[name] = 6 / rank * b @ a
        factors[f"{name}.lora_a"], factors[f"{name}.lora_b"] = (
            (b, a.T.copy()) if name == "token_embd.weight" else (a, b)
        )
    keys = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 6.0,
    }
    return tiny.write(path, keys, factors | (vectors or {})), updates


def write_peft(folder, shapes, rank=4, dtype="f4", extra=None, **config):
    """For modules of those (rows, columns). Return each one's `b @ a`, which the config may scale."""
    random = np.random.default_rng(rank)
    tensors = dict(extra or {})
    products = {}
    for module, (rows, columns) in shapes.items():
        a = random.normal(0, 0.1, (rank, columns)).astype(dtype)
        b = random.normal(0, 0.1, (rows, rank)).astype(dtype)
        products[module] = b.astype("f4") @ a.astype("f4")
        if "embed_tokens" in module:
            tensors |= {f"{module}.lora_embedding_A": b.T.copy(), f"{module}.lora_embedding_B": a.T.copy()}
        else:
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {f"base_model.model.{key}": value for key, value in tensors.items()}, folder / "adapter_model.safetensors"
    )
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank} | config)
    )
    return products
