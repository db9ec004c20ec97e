"""The GGUF file format: its header, and its quantized blocks."""
