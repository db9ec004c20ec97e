"""CUDA sources. Each .cu file is compiled by NVRTC, after a few constants that `backends/cuda` chooses."""
