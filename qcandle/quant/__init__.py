"""Block formats, tensors stored in them, and the kernels that compute with them."""
