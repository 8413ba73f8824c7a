"""Learning from a text how a model should be quantized, one layer at a time."""
