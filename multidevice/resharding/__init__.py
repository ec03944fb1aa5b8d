"""How a tensor moves from one layout to another."""
