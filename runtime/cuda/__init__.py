"""The back end for GPUs."""
