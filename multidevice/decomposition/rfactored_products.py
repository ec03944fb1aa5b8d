"""Keeps the parts of a half product in float32, where a user's `rfactor` has spelled them out.

matmul -> views -> add the bias -> views -> sum
"""

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.graph.fusion import Fusion, Readers
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.attrs import ProductAttrs
from shardfuse.ir.transforms.rewrite import Site, rewrite


def widen_rfactored_products(fusion: Fusion) -> Fusion:
    """Parts that anything but their sum reads keep the type that the user sees."""
    exprs, readers = fusion.exprs(), fusion.readers()
    # Only rfactor sums halves as they are. The front ends cast them first.
    sums = (expr for expr in exprs if expr.op is ops.SUM and expr.inputs[0].data_type.is_half)
    widened = {expr for total in sums for expr in _path_to_product(total.inputs[0], readers)}
    if not widened:
        return fusion

    def rule(site: Site) -> None:
        if site.expr in widened:
            site.outputs[0].data_type = DataType.Float
            if site.expr.op is ops.MATMUL:
                return site.keep(attrs=ProductAttrs(widens=True))
            if site.expr.op is ops.ADD:
                site.inputs[1] = site.build.record(ops.CAST, site.inputs[1], dtype=DataType.Float)
        site.keep()

    return rewrite(fusion, rule)


def _path_to_product(parts: Val, readers: Readers) -> list[Expr]:
    path = []
    while (expr := parts.producer) is not None and len(readers[parts]) == 1:
        path.append(expr)
        if expr.op is ops.MATMUL:
            return path
        if expr.op not in (ops.SET, ops.RESHAPE, ops.PERMUTE, ops.ADD):
            break
        parts = expr.inputs[0]
    return []
