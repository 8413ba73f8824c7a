"""The way back: from a GGUF model to a checkpoint in transformers' layout.

Only the settings are written out for each family. Given those, its `Translation` knows the tensors' names and edits,
and converting the settings again shows whether they say all that the file does.
"""
