"""What this package knows of llama.cpp: its log formats, buffers and flags."""
