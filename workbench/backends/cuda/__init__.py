"""The CUDA back end. NVRTC compiles the kernels, CuPy holds memory and streams, and the driver launches."""
