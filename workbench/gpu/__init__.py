"""Instruments for CUDA kernels: the audit of their machine code, and the check on a real GPU."""
