"""A mesh-free Fusion becomes a list of kernel launches and library calls."""
