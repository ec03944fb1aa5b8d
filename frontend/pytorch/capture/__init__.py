"""Runs a function on fake tensors, and records its ATen ops."""
