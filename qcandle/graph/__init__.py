"""What a model computes, with no device, buffer or token count in it.

`values` has the nodes of a graph and the ways to walk it, and `operations` says what each kind of node means.
`adapters`, `wanted` and `buffers` are passes over a graph. Fusion is one too, but belongs to the device that fuses.
"""
