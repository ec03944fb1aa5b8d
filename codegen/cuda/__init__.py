"""A loop nest becomes a CUDA kernel."""
