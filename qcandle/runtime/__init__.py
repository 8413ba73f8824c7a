"""Running a model on whichever device has it.

`loading` turns a file's `tensors` into a `Runner`, which takes steps. A `Context` is one text, and its `sequence` keeps
the text's tokens and its cache in agreement. `saving` puts those in a file, with the model's `identity`.
"""
