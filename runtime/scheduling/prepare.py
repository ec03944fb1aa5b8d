"""Rewrites that give a mesh-free Fusion the form that kernels want.

    sum(x, [0])           ->  sum(sum_in_parts(x, [0]), [0])   if x is also reduced along its rows
    scatter(i, u, x)      ->  scatter(i, u, copy(x))           which then works in place

The first lets one kernel sum a tensor both ways, as a norm's backward must: its first half rides
on the kernel that works row by row, and the second is small.
"""

from shardfuse.ir import ops
from shardfuse.ir.extent import Extent, ceil_div, floor_div, maximum, minimum, product, symbol
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import operands
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.shapes import Attrs
from shardfuse.ir.transforms.rewrite import Site, rewrite

# The back end's `processors`.
PROCESSORS = symbol("processors")


def prepare(fusion: Fusion) -> Fusion:
    exprs = fusion.exprs()
    reductions = [expr for expr in exprs if expr.op.kind is ops.OpKind.REDUCTION]
    reduced = {(operands(expr)[0].extents, expr.attrs.axes) for expr in reductions}

    def crosses_a_row_reduction(expr: Expr) -> bool:
        source, count = operands(expr)[0], len(expr.attrs.axes)
        axes = tuple(range(source.ndim))
        is_column_sum = expr.op is ops.SUM and expr.attrs.axes == axes[:count]
        has_partner = (source.extents, axes[count:]) in reduced
        return is_column_sum and has_partner and source.data_type.is_floating

    def rule(site: Site) -> None:
        if site.expr in column_sums:
            source, attrs = operands(site.expr)[0], site.expr.attrs
            rows, columns = source.extents[: len(attrs.axes)], source.extents[len(attrs.axes) :]
            shape = (_part_count(product(rows), product(columns)), *columns)
            dtype = source.data_type.widened
            parts = site.temporary(dtype, shape, ops.SUM_IN_PARTS, *site.inputs, attrs=attrs)
            site.define(site.outputs[0], ops.SUM, parts, attrs=Attrs(axes=(0,)))
        elif site.expr.op in ops.SCATTERS:
            start = operands(site.expr)[2]
            own = site.temporary(start.data_type, start.extents, ops.COPY, site.inputs[2])
            site.keep([*site.inputs[:2], own])
        else:
            site.keep()

    column_sums = set(filter(crosses_a_row_reduction, reductions))
    if column_sums or any(expr.op in ops.SCATTERS for expr in exprs):
        return rewrite(fusion, rule)[0]
    return fusion


def _part_count(rows: Extent, columns: Extent) -> Extent:
    """Enough to fill the device, with 4 to 1024 rows each: fewer is traffic, more is rounding."""
    filling = PROCESSORS * maximum(floor_div(8192, columns), 1)
    return maximum(minimum(ceil_div(rows, 4), filling), ceil_div(rows, 1024))
