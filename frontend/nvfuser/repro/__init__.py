"""Writes a definition back out as Python."""
