"""Finds or makes the plan for a call, and runs it."""
