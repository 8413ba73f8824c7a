"""The fused product of quantized weights and activations, and the layouts that it reads."""
