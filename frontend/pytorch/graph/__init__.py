"""A captured program, as data."""
