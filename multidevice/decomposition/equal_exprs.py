"""Makes equal library calls and reductions only once.

Equal pointwise ops are left as they are. A kernel computes them once anyway, and for two kernels
that is cheaper than storing the result. What a checkpoint runs again is meant to run again.
"""

from collections.abc import Hashable

from shardfuse.ir import ops
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, results, tensors, viewed
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.transforms.rewrite import Site, rewrite
from shardfuse.segmenter.regions import is_recomputed, regions

_COSTLY = (ops.OpKind.LIBRARY, ops.OpKind.REDUCTION)


def share_equal_exprs(fusion: Fusion) -> Fusion:
    """Takes and returns a propagated Fusion."""
    if not (firsts := _earlier_equals(fusion)):
        return fusion
    # Two outputs must not come to share their memory.
    returned = set(map(viewed, fusion.outputs()))
    made: dict[Expr, list[TensorView]] = {}

    def rule(site: Site) -> None:
        if (first := firsts.get(site.expr)) is None:
            made[site.expr] = tensors(site.outputs)
            return site.keep()
        for old, new, same in zip(
            results(site.expr), tensors(site.outputs), made[first], strict=True
        ):
            set_layout(new, layout_of(new))  # its reduction axes no longer say anything
            site.build.define(new, ops.COPY if old in returned else ops.SET, same)

    return rewrite(fusion, rule)


def _earlier_equals(fusion: Fusion) -> dict[Expr, Expr]:
    """It numbers the values, so that those with one number are equal."""
    numbers: dict[Val, Hashable] = {}
    seen: dict[Hashable, Expr] = {}
    firsts = {}
    for expr, region in regions(fusion.exprs()).items():
        if expr.op in (ops.TORCH, ops.SEED) or expr.op.updates is not None:  # may have effects
            continue
        given = [numbers.get(x) or (x.data_type, x.name) for x in expr.inputs]
        made = [(x.data_type, x.extents, layout_of(x)) for x in results(expr)]
        key = expr.op, expr.attrs, is_recomputed(expr) and region, expr.outputs[0].data_type
        first = seen.setdefault((key, *given, *made), expr)
        if first is not expr:
            numbers |= {
                x: (y.data_type, y.name) for x, y in zip(expr.outputs, first.outputs, strict=True)
            }
            if expr.op.kind in _COSTLY or _is_stored_cast(expr):
                firsts[expr] = first
    return firsts


def _is_stored_cast(expr: Expr) -> bool:
    """Autocast makes one for each product that reads an activation, and each would be gathered."""
    if expr.op is not ops.CAST or expr.is_scalar or not layout_of(results(expr)[0]).mesh_axes:
        return False
    made = expr.outputs[0]
    return any(use.op is ops.LINEAR and use.inputs[0] is made for use in made.consumers)
