"""From other forms of a model to GGUF: the hub, safetensors, and quantization recipes."""
