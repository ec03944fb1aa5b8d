"""Rewrites a Fusion until each Expr either computes or communicates."""
