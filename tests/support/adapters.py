import numpy as np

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
