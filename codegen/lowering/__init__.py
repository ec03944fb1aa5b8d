"""A group of Exprs becomes one loop nest."""
