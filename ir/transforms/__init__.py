"""Passes that copy a Fusion and need no mesh."""
