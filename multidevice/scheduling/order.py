"""Builds an order of Exprs, for a pass that chooses the places of only some."""

from collections.abc import Iterable

from shardfuse.ir.graph.values import Expr


def append_with_producers(ordered: dict[Expr, None], exprs: Iterable[Expr]) -> None:
    """Appends those that are missing and all that they still need, as they were recorded."""
    pending, missing = list(exprs), set[Expr]()
    for expr in pending:
        if expr not in ordered and expr not in missing:
            missing.add(expr)
            pending += filter(None, (value.producer for value in expr.inputs))
    ordered |= dict.fromkeys(sorted(missing, key=lambda expr: expr.number))
