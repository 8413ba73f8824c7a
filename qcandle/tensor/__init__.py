"""`QTensor`, a tensor in its stored form; `quantize`, with its `encoding` and `fitting`; and its Numba type."""
