"""The default device: traced vector kernels, recorded in plans and replayed by a pool of threads.

`program` is the way in. `fusion` rewrites a graph into the operations of `fused`, `forms` decides how each value is
laid out, and `placement` lays out the weights. Then `layers` record each operation's jobs for a `step`, in a `plan`
that the `pool` runs. `products` has the matrix product, and `cache` the keys, values and states.
"""
