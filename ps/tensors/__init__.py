"""Tensors as bytes and files, the second CUDA stream, and seeded random numbers."""
