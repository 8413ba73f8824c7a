"""Training on the CPU. The forward pass runs on the usual kernels, and this package adds what goes backward.

`../learner.py` drives it. `lowering` rewrites a graph with gradients into the operations that have a kernel here, and
`schedule` records them as a `step`, over `weights`. `products` (with `tiles`), `attention` (with `sight`), `loss`,
`norms` and `rows` (with `slopes`) have the kernels, and `optimizer` has AdamW's.
"""
