"""The Python state that a captured function reads and writes: found, guarded and replayed."""
