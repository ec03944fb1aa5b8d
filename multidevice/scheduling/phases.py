"""Keeps the segmenter from undoing an order that a pass chose: it merges only within a phase."""

from collections.abc import Collection

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.loops import Scope
from shardfuse.ir.graph.tensor_view import results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.transforms.rewrite import Site, rewrite

_BY_THE_HOST = (ops.COUNT_ROWS, *ops.OF_LOOPS)


def updates_last(fusion: Fusion) -> Fusion:
    """An update runs after the last reader of the old value, which must not be amid a loop."""
    exprs = fusion.exprs()
    ordered = sorted(exprs, key=lambda expr: expr.op.updates is not None)
    if ordered == exprs or not any(expr.scope for expr in exprs):
        return fusion
    return rewrite(fusion, Site.keep, order=ordered)


def phases(fusion: Fusion, placed: Collection[str]) -> dict[Expr, int]:
    """One ends at each edge of a task, and at each collective that was put in its place.

    A Fusion with no loop, no ring, no prefetch and no experts is one phase.
    """
    found: dict[Expr, int] = {}
    scope: Scope = ()
    phase = 0
    for expr in fusion.exprs():
        is_fence = expr.op in _BY_THE_HOST or expr.outputs[0].name in placed
        is_step = expr.scope or any(layout_of(tensor).streams for tensor in results(expr))
        is_fence = is_fence or bool(is_step and is_resharding(expr))
        phase += is_fence or expr.scope != scope
        # An update waits for every reader of the old value, and would hold its whole group back.
        found[expr] = -1 if expr.op.updates is not None else phase
        phase, scope = phase + is_fence, expr.scope
    return {expr: phase if n < 0 else n for expr, n in found.items()}
