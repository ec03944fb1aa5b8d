"""Chooses the mesh, the plan and the options for `parallelize`."""
