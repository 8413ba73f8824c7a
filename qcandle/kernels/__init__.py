"""A small language for vector kernels, and its compiler.

A function under `kernel` is traced: `vector`, `memory`, `control` and `maths` write LLVM text as it runs. `packed` and
`tables` have what differs by instruction set, and `target` chooses one. `compiler` makes machine code, through a
`cache`, and `numba_calls` hands the text to Numba instead.
"""
