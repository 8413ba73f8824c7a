"""Models as graphs. Nothing here knows a kernel or a device.

`families` reads a file's keys into a `Config`. `decoder` builds the graph that every family shares, from the `mixers`
and `feed_forward` parts that the config names. `weights` finds each part's tensors by their names.
"""
