"""Reading and writing GGUF and GGML files."""
