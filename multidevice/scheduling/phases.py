"""Keeps the segmenter from undoing an order that a pass chose: it merges only within a phase."""

from collections.abc import Collection, Sequence

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.loops import Scope
from shardfuse.ir.graph.tensor_view import TensorView, results, viewed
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


def layer_cuts(periods: Sequence[Sequence[Expr]]) -> set[str]:
    """The results of one library call in each layer, unless collectives already cut the layers.

    A phase ends at each, so the groups between them are equal, and only one is cut into kernels.
    The call is the one that the fewest values pass which a kernel could have kept to itself.
    """
    exprs, following = periods[:2]
    waiting = (use for expr in filter(is_resharding, exprs) for use in expr.outputs[0].consumers)
    if any(use.op is not ops.SET for use in waiting):
        return set()
    places = {expr: place for place, expr in enumerate([*exprs, *following])}
    passing = [0] * len(exprs)
    for expr in exprs:
        for tensor in (x for x in results(expr) if not _is_stored(viewed(x))):
            last = max((places.get(reader, 0) for reader in tensor.consumers), default=0)
            for place in range(places[expr] + 1, last):
                passing[place % len(exprs)] += 1
    calls = [n for n, x in enumerate(exprs) if x.op.kind is ops.OpKind.LIBRARY and not x.scope]
    if not calls:
        return set()
    best = min(calls, key=passing.__getitem__)
    return {period[best].outputs[0].name for period in periods}


def _is_stored(tensor: TensorView) -> bool:
    """Whether a library call, a collective or the caller has it, or a view of it."""
    views = [tensor]
    for view in views:
        views += (
            x for use in view.consumers if use.op.kind is ops.OpKind.VIEW for x in results(use)
        )
    near = (expr for view in views for expr in (view.producer, *view.consumers) if expr)
    is_met = any(expr.op.kind is ops.OpKind.LIBRARY or is_resharding(expr) for expr in near)
    return is_met or any(view.is_global for view in views)


def in_their_order(fusion: Fusion, cuts: Sequence[Collection[str]]) -> set[Expr]:
    """The Exprs whose groups need no search: those of loops, and those between layers' cuts."""
    exprs = fusion.exprs()
    found = {expr for expr in exprs if expr.scope}
    for names in cuts:
        places = [n for n, expr in enumerate(exprs) if expr.outputs[0].name in names]
        found.update(exprs[places[0] : places[-1]] if places else ())
    return {expr for expr in found if expr.op.updates is None}


def phases(fusion: Fusion, placed: Collection[str]) -> dict[Expr, int]:
    """One ends at each edge of a task, and at each collective that was put in its place.

    A Fusion with no loop, no ring, no prefetch, no experts and no folded layers is one phase.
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
