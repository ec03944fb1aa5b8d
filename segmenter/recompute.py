"""Copies cheap chains into the groups that read them, so that their results need not be stored."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shardfuse.ir import ops
from shardfuse.ir.extent import exact_quotient, product
from shardfuse.ir.graph.tensor_view import TensorView, operands, results
from shardfuse.ir.graph.values import Expr, live_exprs
from shardfuse.segmenter.graph import in_order
from shardfuse.segmenter.groups import Part, inputs_of
from shardfuse.segmenter.rules import RECOMPUTE, Pattern, pattern_of
from shardfuse.segmenter.search import Search

_LONGEST_CHAIN = 4
_CHEAP = {
    *(ops.CAST, ops.NEG, ops.ABS, ops.ADD, ops.SUB, ops.MUL, ops.MINIMUM, ops.MAXIMUM, ops.WHERE),
    *(ops.EQ, ops.NE, ops.LT, ops.LE, ops.GT, ops.GE, ops.FULL, ops.IOTA),
    *(ops.BROADCAST, ops.EXPAND),
}


def recompute(search: Search, parts: Sequence[Part]) -> list[Part]:
    """Returns the parts with their copies, and without what no one reads any more."""
    assert search.can_merge is not None
    home = {expr: part for part in parts for expr in part.exprs}
    # An input that is updated in place may no longer hold the value that the chain read.
    updated = {operands(expr)[1] for expr in search.exprs if expr.op is ops.ASSIGN}
    rewritten = []
    for part in parts:
        outputs = search.outputs_of(part.exprs)
        is_kernel = not any(pattern_of(e.op) is Pattern.OPAQUE for e in part.exprs)
        for tensor in inputs_of(part.exprs) if is_kernel else ():
            if tensor.producer not in home or _is_passed_on(tensor, part, outputs):
                continue
            rule, chain = "repeating unary ops on an input", _unary_chain(tensor)
            if chain is None and RECOMPUTE not in search.options.rules_off:
                rule, chain = RECOMPUTE, _cheap_chain(tensor, set(home[tensor.producer].exprs))
            if not chain or not updated.isdisjoint(inputs_of(chain)):
                continue
            exprs = in_order({*part.exprs, *chain})
            is_small = len(exprs) <= search.options.max_ops_per_group
            fits = is_small and search.can_merge(exprs, outputs)
            if search.log is not None:
                last = part.exprs[-1].outputs[0].name
                verdict = "copied" if fits else "refused: the group would not be one kernel"
                search.log(f"{tensor.name} into the group of {last} by {rule}: {verdict}")
            if fits:
                part = Part(tuple(exprs), part.copies | (set(chain) - set(part.exprs)))
        rewritten.append(part)
    return _without_dead(rewritten, search.fusion.outputs())


def _unary_chain(tensor: TensorView) -> list[Expr] | None:
    chain = []
    while (expr := tensor.producer) is not None:
        if expr.op.kind is not ops.OpKind.POINTWISE or len(expr.inputs) != 1 or not operands(expr):
            return None
        chain.append(expr)
        (tensor,) = operands(expr)
    return chain


def _cheap_chain(tensor: TensorView, home: Collection[Expr]) -> list[Expr] | None:
    """All that leads to the tensor within its group, if that is cheap and reads no more than it."""
    chain: dict[Expr, None] = {}
    pending = [tensor]
    while pending:
        if (expr := pending.pop().producer) in home and expr is not None and expr not in chain:
            chain[expr] = None
            if expr.op not in _CHEAP or len(chain) > _LONGEST_CHAIN:
                return None
            pending += operands(expr)
    if all(expr.op.kind is ops.OpKind.VIEW for expr in chain):
        return None
    read = 0  # bytes for each element, from the sources that are not broadcast
    for source in inputs_of(list(chain)):
        repeats = exact_quotient(product(tensor.extents), product(source.extents))
        read += source.data_type.itemsize if repeats in (None, 1) else 0
    return list(chain) if read <= tensor.data_type.itemsize else None


def _is_passed_on(tensor: TensorView, part: Part, outputs: Collection[TensorView]) -> bool:
    """Whether an output of the group is a view of the tensor, which must then be in memory."""
    views = {tensor}
    for expr in part.exprs:
        if expr.op.kind is ops.OpKind.VIEW and expr.inputs[0] in views:
            views.update(results(expr))
    return not views.isdisjoint(outputs)


def _without_dead(parts: Sequence[Part], outputs: Sequence[TensorView]) -> list[Part]:
    wanted, kept = set(outputs), []
    for part in reversed(parts):
        needed = {t for e in part.exprs if e not in part.copies for t in results(e) if t in wanted}
        if live := live_exprs(part.exprs, needed):
            kept.append(Part(tuple(live), part.copies.intersection(live)))
            wanted.update(inputs_of(live))
    return kept[::-1]
