"""The back ends: each owns the bytes of the weights, cache and scratch, and runs the ops."""
