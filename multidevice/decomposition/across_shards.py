"""Spells out the ops that work along a sharded axis, so that only a summary of a shard travels.

    scan          each shard's total; a rank scans its own, and adds the totals before it
    topk          each shard's best k, with their global positions
    welford       as a variance in two passes, which statistics.py then takes up
    scatter_add   a table of each shard's sums, as for an embedding's gradient

The tensors that this adds have a layout only where it matters. Propagation gives the rest theirs.
"""

import itertools
import math
from dataclasses import replace

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Requirement, Sizes, evaluate, exceeds, minimum
from shardfuse.ir.graph.builder import identity
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, tensors
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.attrs import POSITION, AxisAttrs, FormulaAttrs, IndexAttrs, TopKAttrs
from shardfuse.ir.ops.shapes import with_size
from shardfuse.ir.tiling import MeshLevel, in_blocks, is_ragged
from shardfuse.ir.transforms.rewrite import Site, rewrite
from shardfuse.multidevice.decomposition.routing import follows_a_sharded_sort
from shardfuse.multidevice.decomposition.stacking import builder_for, longest_shard, stacked
from shardfuse.multidevice.decomposition.statistics import merge_statistics
from shardfuse.multidevice.propagation.propagate import lay_out
from shardfuse.segmenter.rewrites import welford_in_two_passes

_REDUCTION_OF = {scan: reduction for reduction, scan in ops.SCANS.items()}


def summarize_shards(fusion: Fusion, sizes: Sizes, guards: list[Requirement]) -> Fusion:
    """Takes and returns a propagated Fusion. `sizes` only choose; the result is right for any."""

    def pays(expr: Expr) -> bool:
        if expr.op is ops.SCATTER_ADD:  # an all-reduce moves its table twice
            _, updates, table = (x.extents[expr.axis] for x in operands(expr))
            return _has_sharded_updates(expr) and exceeds(updates - 2 * table, 0, sizes, guards)
        if expr.op not in (*_REDUCTION_OF, ops.TOPK, ops.WELFORD):
            return False
        source, axes = operands(expr)[0], expr.axes or (expr.axis,)
        cuts = [layout_of(source).axes[axis] for axis in axes]
        if not any(cuts) or any(map(is_ragged, cuts)):
            return False
        # If every element is a candidate, gathering the axis moves less.
        count = expr.attrs.count if isinstance(expr.attrs, TopKAttrs) else 0
        return evaluate(count, sizes) <= evaluate(longest_shard(source, axes[0]), sizes)

    def rule(site: Site) -> None:
        if site.expr not in chosen:
            site.keep()
        elif site.expr.op is ops.WELFORD:
            welford_in_two_passes(site)
        elif site.expr.op is ops.SCATTER_ADD:
            _scatter_add(site)
        else:
            (_topk if site.expr.op is ops.TOPK else _scan)(site)

    if chosen := set(filter(pays, fusion.exprs())):
        fusion = lay_out(rewrite(fusion, rule))
    return merge_statistics(fusion, sizes)


def _scan(site: Site) -> None:
    build, scan, axis = builder_for(site), site.expr.op, site.expr.axis
    (source,), reduction = tensors(site.inputs), _REDUCTION_OF[scan]
    start, layout = identity(reduction, source.data_type), layout_of(source)
    # Only blocks follow one another. Under any other sharding, the totals would be the tensor.
    if not all(isinstance(level, MeshLevel) for level in layout.axes[axis]):
        layout = layout.with_axis(axis, in_blocks(layout.axes[axis]))
    shards = stacked(build, build.moved(source, layout), axis, start)
    totals = build.reduce(reduction, shards, axis + 1)
    totals = build.moved(totals, layout.with_axis(axis, ()))
    shifted = build.padded(totals, axis, 1, 0, build.constant(start, source.data_type))
    earlier = build.narrow(shifted, axis, 0, totals.extents[axis])
    before = build.record(scan, earlier, attrs=AxisAttrs(axis))
    before = build.reshape(before, with_size(shards.extents, axis + 1, 1))
    own = build.record(scan, shards, attrs=AxisAttrs(axis + 1))
    whole = build.moved(build.record(ops.STEPS[reduction], own, before), layout_of(shards))
    result = build.record(
        ops.UNSTACK_SHARDS, whole, attrs=AxisAttrs(axis), shape=source.extents, layout=layout
    )
    build.define(site.outputs[0], ops.SET, result)


def _topk(site: Site) -> None:
    build, attrs, (source,) = builder_for(site), site.expr.attrs_as(TopKAttrs), tensors(site.inputs)
    axis, dtype, layout = attrs.axis, source.data_type, layout_of(source)

    def best(tensor: TensorView, along: int, count: Extent, descending: bool) -> list[TensorView]:
        wanted = TopKAttrs(along, count, descending)
        dtypes = [tensor.data_type, DataType.Int]
        return tensors(site.fusion.record(ops.TOPK, [tensor], dtypes, build.source, wanted))

    def all_gathered(candidates: TensorView) -> TensorView:
        everywhere = build.moved(candidates, layout.with_axis(axis, (), ()))
        ranks, each = candidates.extents[axis : axis + 2]
        return build.reshape(everywhere, with_size(source.extents, axis, ranks * each))

    terms = FormulaAttrs(with_size((0,) * source.ndim, axis, POSITION))
    positions = build.record(ops.IOTA, attrs=terms, dtype=DataType.Int, shape=source.extents)
    set_layout(positions, layout)
    # Padding has the worst value and the last position, so it loses every tie too.
    lowest, highest = dtype.limits
    worst = lowest if attrs.descending else math.nan if dtype.is_floating else highest
    shards = stacked(build, source, axis, worst)
    positions = stacked(build, positions, axis, DataType.Int.limits[1])
    count = minimum(attrs.count, shards.extents[axis + 1])
    values, picks = best(shards, axis + 1, count, attrs.descending)
    positions = all_gathered(build.record(ops.GATHER, picks, positions, attrs=IndexAttrs(axis + 1)))
    positions, order = best(positions, axis, positions.extents[axis], descending=False)
    values = build.record(ops.GATHER, order, all_gathered(values), attrs=IndexAttrs(axis))
    values, picks = best(values, axis, attrs.count, attrs.descending)
    build.define(site.outputs[0], ops.SET, values)
    build.define(site.outputs[1], ops.GATHER, picks, positions, attrs=IndexAttrs(axis))


def _has_sharded_updates(expr: Expr) -> bool:
    """Not a mixture's rows, which routing.py takes straight to their ranks."""
    cuts = (levels for tensor in involved(expr) for levels in layout_of(tensor).axes)
    is_routed = any(map(is_ragged, cuts)) or follows_a_sharded_sort(operands(expr)[0])
    return bool(layout_of(operands(expr)[1]).axes[expr.axis]) and not is_routed


def _scatter_add(site: Site) -> None:
    build, axis, (indices, updates, start) = builder_for(site), site.expr.axis, tensors(site.inputs)
    places = stacked(build, build.moved(indices, layout_of(updates)), axis, 0)
    terms = stacked(build, updates, axis, 0)
    held, wanted = layout_of(terms), layout_of(tensors(site.outputs)[0])
    # A table stays cut by the mesh axes along which the ranks have the same updates.
    cuts = wanted.axes[axis] if wanted.mesh == held.mesh else ()
    kept = itertools.takewhile(
        lambda x: type(x) is MeshLevel and x.axis not in held.mesh_axes, cuts
    )
    layout = held.with_axis(axis + 1, tuple(kept))
    shape = with_size(terms.extents, axis + 1, start.extents[axis])
    zeros = build.record(ops.FULL, build.constant(0, start.data_type), shape=shape, layout=layout)
    attrs = replace(site.expr.attrs_as(IndexAttrs), axis=axis + 1)
    tables = build.record(ops.SCATTER_ADD, places, terms, zeros, attrs=attrs, layout=layout)
    build.define(site.outputs[0], ops.ADD, start, build.reduce(ops.SUM, tables, axis))
