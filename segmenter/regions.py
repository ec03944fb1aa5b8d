"""Keeps each checkpointed region's recomputation where the backward has put it.

It reads only what the forward saved, so no dependency holds it back. A merge with another
region's ops, or with the backward before it, would have all their activations live at once.
"""

from collections.abc import Iterable

from shardfuse.ir.graph.values import Expr

# Ends the source of an op that a backward runs again. Every pass hands an op's source on.
RECOMPUTED = " (recomputed)"


def is_recomputed(expr: Expr) -> bool:
    return expr.source.endswith(RECOMPUTED)


def regions(exprs: Iterable[Expr]) -> dict[Expr, int]:
    """Numbers the stretches of a program. Each is one recomputation, and the ops up to the next."""
    found, number, is_inside = {}, 0, False
    for expr in exprs:
        was_inside, is_inside = is_inside, is_recomputed(expr)
        found[expr] = number = number + (is_inside and not was_inside)
    return found
