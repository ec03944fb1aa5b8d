"""Which ops may fail on the values of their operands, as torch's do."""

from shardfuse.ir import ops
from shardfuse.ir.graph.tensor_view import operands
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.attrs import ForeignAttrs, IndexAttrs


def can_fail(expr: Expr) -> bool:
    if isinstance(expr.attrs, IndexAttrs):
        return not expr.attrs.is_in_range and not _takes_a_ranking(expr)
    return expr.op in (ops.CHECK, ops.ONE_HOT) or expr.may_divide_by_zero or raises_on_host(expr)


def raises_on_host(expr: Expr) -> bool:
    """Whether it may raise even on a GPU, where a kernel that fails traps instead."""
    return expr.op.is_routed or (expr.op is ops.TORCH and expr.attrs_as(ForeignAttrs).can_fail)


def _takes_a_ranking(expr: Expr) -> bool:
    """Whether its indices are those of a topk, along an axis as long as the one that they index."""
    indices, *_, table = operands(expr)
    while (made := indices.producer) is not None and made.op.kind is ops.OpKind.VIEW:
        indices = operands(made)[0]
    if made is None or made.op is not ops.TOPK or indices is not made.outputs[1]:
        return False
    return operands(made)[0].extents[made.axis] == table.extents[expr.axis]
