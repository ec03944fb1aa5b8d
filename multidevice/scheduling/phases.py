"""Keeps the segmenter from undoing an order that a pass chose: it merges only within a phase."""

from collections.abc import Collection

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.tensor_view import involved
from shardfuse.ir.graph.values import Expr


def phases(fusion: Fusion, placed: Collection[str]) -> dict[Expr, int]:
    """One ends where a stream takes another step, and at each collective that was put in its place.

    A Fusion with no stream, no prefetch and no experts is one phase.
    """
    found: dict[Expr, int] = {}
    phase, current = 0, None
    for expr in fusion.exprs():
        levels = (level for x in involved(expr) for level in layout_of(x).streams)
        steps = {(level.ways, level.ring, level.step) for level in levels}
        is_fence = expr.op is ops.COUNT_ROWS or expr.outputs[0].name in placed
        is_fence = is_fence or bool(steps and is_resharding(expr))
        phase += is_fence or bool(steps and steps != current)
        # An update waits for every reader of the old value, and would hold its whole group back.
        found[expr] = -1 if expr.op.updates is not None else phase
        phase, current = phase + is_fence, steps or current
    return {expr: phase if n < 0 else n for expr, n in found.items()}
