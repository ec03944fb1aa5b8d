"""Keeps the parts of a half product in float32, where a user's `rfactor` has spelled them out.

matmul -> views -> add the bias -> views -> sum
"""

from collections import Counter
from dataclasses import replace

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.transforms.rewrite import Site, rewrite


def widen_rfactored_products(fusion: Fusion) -> Fusion:
    """Parts that anything but their sum reads keep the type that the user sees."""
    exprs = fusion.exprs()
    readers = Counter([*(value for expr in exprs for value in expr.inputs), *fusion.outputs()])
    # Only rfactor sums halves as they are. The front ends cast them first.
    sums = (expr for expr in exprs if expr.op is ops.SUM and expr.inputs[0].data_type.is_half)
    widened = {expr for total in sums for expr in _path_to_product(total.inputs[0], readers)}
    if not widened:
        return fusion

    def rule(site: Site) -> None:
        expr, inputs, attrs = site.expr, site.inputs, site.expr.attrs
        if expr in widened:
            site.outputs[0].data_type = DataType.Float
            attrs = replace(attrs, widens=expr.op is ops.MATMUL)
            if expr.op is ops.ADD:
                build = Builder(site.fusion, expr.source)
                inputs[1] = build.record(ops.CAST, inputs[1], dtype=DataType.Float)
        site.fusion.append(expr.op, inputs, site.outputs, attrs, expr.source)

    return rewrite(fusion, rule, fusion.container.fork())[0]


def _path_to_product(parts: Val, readers: Counter[Val]) -> list[Expr]:
    path = []
    while (expr := parts.producer) is not None and readers[parts] == 1:
        path.append(expr)
        if expr.op is ops.MATMUL:
            return path
        if expr.op not in (ops.SET, ops.RESHAPE, ops.PERMUTE, ops.ADD):
            break
        parts = expr.inputs[0]
    return []
