"""A Fusion, and the values and expressions that it is made of."""
