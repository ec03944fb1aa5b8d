"""Runs a mesh-free Fusion on one device."""
