"""`QTensor`, and `quantize`."""
