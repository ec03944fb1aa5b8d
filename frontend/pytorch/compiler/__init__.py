"""A capture becomes forward and backward programs."""
