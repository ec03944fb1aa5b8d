"""`compile`, `parallelize`, and the loading of weights."""
