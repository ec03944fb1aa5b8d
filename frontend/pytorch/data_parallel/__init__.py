"""`data_parallel=`: each replica runs a program of its own, on a batch of its own."""
