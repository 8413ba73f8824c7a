"""A small language for vector kernels, its compiler, and the threads that run them."""
