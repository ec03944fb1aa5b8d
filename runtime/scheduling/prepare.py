"""Rewrites that give a mesh-free Fusion the form that kernels want.

    sum(x, [0])           ->  sum(sum_in_parts(x, [0]), [0])   if x is also reduced along its rows
    scatter(i, u, x)      ->  scatter(i, u, copy(x))           which then works in place

The first lets one kernel sum a tensor both ways, as a norm's backward must: its first half rides
on the kernel that works row by row, and the second is small.
"""

from shardfuse.ir import ops
from shardfuse.ir.extent import Extent, ceil_div, floor_div, maximum, minimum, product, symbol
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import operands, tensors
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.attrs import ReductionAttrs
from shardfuse.ir.transforms.rewrite import Site, rewrite

# The back end's `processors`.
PROCESSORS = symbol("processors")


def prepare(fusion: Fusion) -> Fusion:
    exprs = fusion.exprs()
    reductions = [expr for expr in exprs if expr.op.kind is ops.OpKind.REDUCTION]
    reduced = {(operands(expr)[0].extents, expr.axes) for expr in reductions}

    def crosses_a_row_reduction(expr: Expr) -> bool:
        source, count = operands(expr)[0], len(expr.axes)
        axes = tuple(range(source.ndim))
        is_column_sum = expr.op is ops.SUM and expr.axes == axes[:count]
        has_partner = (source.extents, axes[count:]) in reduced
        return is_column_sum and has_partner and source.data_type.is_floating

    def rule(site: Site) -> None:
        if site.expr in column_sums:
            (source,), count = tensors(site.inputs), len(site.expr.axes)
            rows, columns = source.extents[:count], source.extents[count:]
            shape = (_part_count(product(rows), product(columns)), *columns)
            dtype, attrs = source.data_type.widened, site.expr.attrs
            parts = site.build.record(
                ops.SUM_IN_PARTS, source, attrs=attrs, dtype=dtype, shape=shape
            )
            site.build.define(site.outputs[0], ops.SUM, parts, attrs=ReductionAttrs((0,)))
        elif site.expr.op in ops.SCATTERS:
            own = site.build.pointwise(ops.COPY, tensors(site.inputs)[2])
            site.keep([*site.inputs[:2], own])
        else:
            site.keep()

    column_sums = set(filter(crosses_a_row_reduction, reductions))
    if column_sums or any(expr.op in ops.SCATTERS for expr in exprs):
        return rewrite(fusion, rule, fusion.container)
    return fusion


def _part_count(rows: Extent, columns: Extent) -> Extent:
    """Enough to fill the device, with 4 to 1024 rows each: fewer is traffic, more is rounding."""
    filling = PROCESSORS * maximum(floor_div(8192, columns), 1)
    return maximum(minimum(ceil_div(rows, 4), filling), ceil_div(rows, 1024))
