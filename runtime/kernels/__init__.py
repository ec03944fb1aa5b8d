"""Generated kernels, and the caches that keep them."""
