"""The textbook device: one short Numba function for each operation, in float64, with nothing fused or rounded.

To learn how a language model works, read `models/decoder.py` for the order of the operations, and then these:

    layers      embeddings, the matrix product, norms and activations
    attention   rotary positions, and attention
    experts     routing tokens to experts, and back
    recurrent   the short convolution, Mamba-2's scan, and the gated delta rule
    program     calls them, one after the other

To learn how it is trained, read `graph/gradients.py`, and then the function that follows each of those kernels.
`learner` runs them, and moves the weights.

Arrays are (tokens, width) unless a comment says otherwise. Every other device is tested against this one.
"""
