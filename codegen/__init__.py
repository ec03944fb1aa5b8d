"""Turns a group of Exprs into kernel source, for a GPU or a CPU."""
