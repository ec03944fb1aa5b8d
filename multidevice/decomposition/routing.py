"""Takes the rows of a mixture of experts to their experts' ranks, and back.

Rows that are picked from, or put into, another rank's shard travel by one all-to-all. The *routing*
is the list of those rows. Every rank gathers and sorts a short one. A long one stays sharded, for a
few more rounds of small messages.
"""

import functools
from collections.abc import Callable, Mapping

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Requirement, Sizes, exceeds
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.attrs import POSITION, FormulaAttrs, IndexAttrs, TopKAttrs
from shardfuse.ir.tiling import MeshLevel, Tiling, in_blocks, is_ragged, mesh_axes
from shardfuse.ir.transforms.rewrite import Site, rewrite
from shardfuse.multidevice.decomposition.stacking import builder_for
from shardfuse.multidevice.propagation.propagate import grouped_products
from shardfuse.multidevice.propagation.stages import propagate_over_stages

# Below this, the extra rounds cost more than a sort of the whole list.
LONGEST_GATHERED_ROUTING = 16384

IsLong = Callable[[Extent, int], bool]


def propagate_with_routing(fusion: Fusion, sizes: Sizes, guards: list[Requirement]) -> Fusion:
    """A long sort by expert leaves its results sharded, so their readers are propagated again."""
    propagated = propagate_over_stages(fusion)
    sorts = _long_sorts(propagated, functools.partial(exceeds, sizes=sizes, guards=guards))

    def rule(site: Site) -> None:
        if (layout := sorts.get(site.outputs[-1].name)) is not None:
            _sort_across_ranks(site, layout)
        elif _is_sort(site.expr) and site.inputs[0].name in sorts:
            _invert(site)
        else:
            site.keep()

    return propagate_over_stages(rewrite(fusion, rule)) if sorts else propagated


def _long_sorts(propagated: Fusion, is_long: IsLong) -> dict[str, Layout]:
    """By the name of the order that each finds, the layout of its keys."""
    products = grouped_products(propagated.exprs()).values()
    if not any(is_ragged(cuts) for x in products for cuts in layout_of(operands(x)[0]).axes):
        return {}
    found = {}
    for expr in filter(_is_sort, propagated.exprs()):
        held, (length,) = layout_of(operands(expr)[0]), operands(expr)[0].extents
        if held.axes[0] and is_long(length, LONGEST_GATHERED_ROUTING):
            found[expr.outputs[1].name] = held.with_axis(0, _in_one_run(held.axes[0]))
    return found


def _is_sort(expr: Expr) -> bool:
    """Of a list of integers, in rising order."""
    if not isinstance(expr.attrs, TopKAttrs) or expr.attrs.descending:
        return False
    (keys,) = operands(expr)
    return not keys.data_type.is_inexact and keys.extents == (expr.attrs.count,)


def _sort_across_ranks(site: Site, layout: Layout) -> None:
    build, (keys,) = builder_for(site), tensors(site.inputs)
    shape, cut = (*keys.extents, 2), Layout(layout.mesh, (*layout.axes, ()))
    placed = build.moved(keys, layout)
    pairs = build.record(ops.ROUTED_SORT, placed, dtype=DataType.Int, shape=shape, layout=cut)
    for column, output in enumerate(site.outputs):
        listed = build.reshape(build.narrow(pairs, 1, column, 1), keys.extents)
        build.define(output, ops.CAST, listed)


def _invert(site: Site) -> None:
    """Sorting a sort's order undoes it, which takes no comparisons."""
    build, (order,), (values, inverse) = builder_for(site), tensors(site.inputs), site.outputs
    build.define(values, ops.IOTA, attrs=FormulaAttrs((POSITION,)))
    build.define(inverse, ops.SCATTER, order, values, order, attrs=IndexAttrs(0))


def routed_form(
    expr: Expr, layouts: Mapping[TensorView, Layout], is_long: IsLong
) -> tuple[list[tuple[TensorView, Layout]], Layout] | None:
    """For a gather or a scatter of whole rows, to or from ragged ones or by a sharded sort's order:
    the operands of its routed form, each with a layout, and the layout of the result."""
    if expr.op not in ops.ROUTED or expr.axis != 0:
        return None
    (indices, rows, *start), (result,) = operands(expr), results(expr)
    held, wanted = layouts[rows], layouts[result]
    listed = _along_rows(indices) if start else indices
    if listed is None or not listed.ndim or not result.ndim or held.mesh != wanted.mesh:
        return None
    are_ragged = rows.data_type.is_floating and any(is_ragged(x.axes[0]) for x in (held, wanted))
    if rows.data_type.is_float8 or not (are_ragged or _is_sorted_across_ranks(listed)):
        return None
    own = layouts[listed].on(held.mesh).axes[0]
    stays_sharded = bool(own) and is_long(listed.extents[0], LONGEST_GATHERED_ROUTING)
    cuts = held.axes[0] or (own if start and stays_sharded else ())
    if not cuts or not (start or wanted.axes[0]):
        return None
    source, target = _in_one_run(cuts), _in_one_run(wanted.axes[0] or in_blocks(cuts))
    taken = {*mesh_axes(source), *mesh_axes(target)}
    rest = [levels if taken.isdisjoint(mesh_axes(levels)) else () for levels in held.axes[1:]]
    layout = Layout(held.mesh, (target, *[()] * (listed.ndim - 1), *rest))
    listing = Layout.replicated(held.mesh, listed.ndim)
    if stays_sharded:
        listing = listing.with_axis(0, source if start else target)
    placed = [(rows, Layout(held.mesh, (source, *rest))), (listed, listing)]
    return [*placed, *((tensor, layout) for tensor in start)], layout


def follows_a_sharded_sort(indices: TensorView) -> bool:
    """For a scatter's."""
    return (listed := _along_rows(indices)) is not None and _is_sorted_across_ranks(listed)


def _is_sorted_across_ranks(listed: TensorView) -> bool:
    """Whether the list is such a sort's result, or is made from one entry by entry."""
    while (made := listed.producer) is not None and made.op is not ops.ROUTED_SORT:
        given = [x for x in operands(made) if x.extents[:1] == listed.extents[:1]]
        if not given or made.op.kind is ops.OpKind.LIBRARY:
            return False
        listed = given[0]
    return made is not None


def _in_one_run(levels: Tiling) -> Tiling:
    return levels if all(isinstance(level, MeshLevel) for level in levels) else in_blocks(levels)


def _along_rows(indices: TensorView) -> TensorView | None:
    """The list that a scatter's indices repeat along every other axis, if they do."""
    rows = indices.extents[0]
    while indices.ndim > 1:
        view = indices.producer
        if view is None or view.op not in (ops.EXPAND, ops.BROADCAST, ops.RESHAPE):
            return None
        indices = operands(view)[0]
        if indices.extents[:1] != (rows,):
            return None
    return indices
