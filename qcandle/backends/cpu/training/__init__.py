"""Kernels for training: the backward pass, and what the forward pass does otherwise than for inference."""
