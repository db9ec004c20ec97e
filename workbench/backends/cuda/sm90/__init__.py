"""Launches of the kernels in kernels/cuda/sm90, which only Hopper GPUs (H100, H200) run."""
