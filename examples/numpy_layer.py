"""A quantized matrix in NumPy code: `python examples/numpy_layer.py`."""

import numpy as np

import qcandle

random = np.random.default_rng(0)
weights = random.standard_normal((512, 1024), np.float32)
x = random.standard_normal((8, 1024), np.float32)

w = qcandle.quantize(weights, "Q6_K")
y = x @ w.T  # fused: `w` is never expanded

error = np.linalg.norm(y - x @ weights.T) / np.linalg.norm(y)
print(f"{w} takes {w.nbytes / weights.nbytes:.0%} of the memory, at a relative error of {error:.3f}")
