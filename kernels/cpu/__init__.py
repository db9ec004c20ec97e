"""CPU kernels, in Python. Numba compiles them; see docs/architecture.md."""
