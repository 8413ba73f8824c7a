"""Training on the CPU. The forward pass runs on the usual kernels, and this package adds what goes backward.

`lowering` rewrites a graph with gradients into the operations that have a kernel here, and `part` records them.
`products`, `attention`, `loss`, `norms` and `rows` have the kernels, and `optimizer` has AdamW's.
"""
