"""The default device: traced vector kernels, recorded in plans and replayed by a pool of threads."""
