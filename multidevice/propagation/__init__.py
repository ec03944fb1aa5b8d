"""Gives every tensor a mesh and a layout."""
