"""A global plan becomes one rank's host program, and then a Python function."""
