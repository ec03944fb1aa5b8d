"""Checkpoints, exports and weights on disk."""
