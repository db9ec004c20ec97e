"""Batched decoding over a paged cache."""
