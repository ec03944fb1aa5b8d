"""Ranks find each other and exchange buffers."""
