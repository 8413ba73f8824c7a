"""A vector or a score for each of many texts.

`passages` turns texts into the tokens to read, `packing` shares steps among them, and `pooling` makes the results.
"""
