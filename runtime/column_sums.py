"""Lets one kernel sum a tensor along its rows and along its columns, as a norm's backward must.

    sum(x, [0])  ->  sum(sum_in_parts(x, [0]), [0])

The first half rides on the kernel that works row by row; the second is small.
"""

from shardfuse.ir import ops
from shardfuse.ir.extent import Extent, ceil_div, floor_div, maximum, minimum, product, symbol
from shardfuse.ir.fusion import Fusion
from shardfuse.ir.shapes import Attrs
from shardfuse.ir.tensor_view import operands
from shardfuse.ir.values import Expr

# The back end's `processors`.
PROCESSORS = symbol("processors")


def split_column_sums(fusion: Fusion) -> Fusion:
    """The result takes over the tensors of `fusion`, which other groups refer to."""
    exprs = fusion.exprs()
    reductions = [expr for expr in exprs if expr.op.kind is ops.OpKind.REDUCTION]
    reduced = {(operands(expr)[0].extents, expr.attrs.axes) for expr in reductions}

    def crosses_a_row_reduction(expr: Expr) -> bool:
        source, count = operands(expr)[0], len(expr.attrs.axes)
        axes = tuple(range(source.ndim))
        is_column_sum = expr.op is ops.SUM and expr.attrs.axes == axes[:count]
        return (
            is_column_sum
            and source.data_type.is_floating
            and (source.extents, axes[count:]) in reduced
        )

    if not (chosen := set(filter(crosses_a_row_reduction, reductions))):
        return fusion
    rewritten = Fusion.over(fusion.container, fusion.inputs(), [], fusion.outputs())
    for expr in exprs:
        inputs, attrs = expr.inputs, expr.attrs
        if expr in chosen:
            source, count = operands(expr)[0], len(attrs.axes)
            rows, columns = product(source.extents[:count]), source.extents[count:]
            shape = (_part_count(rows, product(columns)), *columns)
            parts = rewritten.new_tensor(source.data_type.widened, shape)
            rewritten.append(ops.SUM_IN_PARTS, inputs, [parts], attrs, expr.source)
            inputs, attrs = (parts,), Attrs(axes=(0,))
        rewritten.append(expr.op, inputs, expr.outputs, attrs, expr.source)
    return rewritten


def _part_count(rows: Extent, columns: Extent) -> Extent:
    """Enough to fill the device, with 4 to 1024 rows each: fewer is traffic, more is rounding."""
    filling = PROCESSORS * maximum(floor_div(8192, columns), 1)
    return maximum(minimum(ceil_div(rows, 4), filling), ceil_div(rows, 1024))
