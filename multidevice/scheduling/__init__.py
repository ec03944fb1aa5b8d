"""Cuts, joins and orders collectives so that they cost less time or memory."""
