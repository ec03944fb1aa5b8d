"""Grouped products whose groups are sharded, as a mixture of experts' are.

The rows follow their groups, so a rank's share of them depends on data (see RaggedLevel). The host
reads the offsets once, and the rest of the program runs at the sizes that it finds: nothing is
padded, and there is no capacity to exceed. routing.py brings the rows to their ranks.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Sizes, evaluate, evaluate_all
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import involved, operands
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.ops.attrs import GroupedProductAttrs, RowCountAttrs
from shardfuse.ir.tiling import RaggedLevel, in_blocks, is_ragged
from shardfuse.ir.transforms.rewrite import Site, deferring, rewrite
from shardfuse.multidevice.propagation.propagate import grouped_products

# Routers are uneven. Where experts have a capacity, this is the usual factor over an even share.
_BUSIEST_SHARE = 1.25


def number_groupings(fusion: Fusion) -> Fusion:
    """Products that cut as many rows by the same offsets get the same number."""
    numbers: dict[tuple[Val, Extent], int] = {}

    def rule(site: Site) -> None:
        if site.expr.op is not ops.GROUPED_MM:
            return site.keep()
        number = numbers.setdefault((site.expr.inputs[2], _rows(site.expr)), len(numbers) + 1)
        site.keep(attrs=replace(site.expr.attrs_as(GroupedProductAttrs), grouping=number))

    has_groups = any(expr.op is ops.GROUPED_MM for expr in fusion.exprs())
    return rewrite(fusion, rule) if has_groups else fusion


def _rows(product: Expr) -> Extent:
    left, right, _ = operands(product)
    return left.extents[0] if right.ndim == 3 else right.extents[left.ndim - 2]


def with_plain_outputs(fusion: Fusion) -> Fusion:
    """Takes and returns a propagated Fusion. A caller gets ragged rows in even blocks."""
    ragged = {x for x in fusion.returned() if any(map(is_ragged, layout_of(x).axes))}
    if not ragged:
        return fusion
    plain = Fusion.over(fusion.container, fusion.inputs(), fusion.exprs(), [], fusion)
    for tensor in fusion.outputs():
        if tensor in ragged and tensor.producer is not None:
            layout = layout_of(tensor)
            axes = tuple(in_blocks(cuts) if is_ragged(cuts) else cuts for cuts in layout.axes)
            tensor = Builder(plain, tensor.producer.source).moved(tensor, Layout(layout.mesh, axes))
        plain.add_output(tensor)
    return rewrite(plain, Site.keep)  # with statements of its own


def count_rows(fusion: Fusion) -> Fusion:
    """Takes and returns a decomposed Fusion. What has ragged rows then follows their counting."""
    exprs = fusion.exprs()
    products = grouped_products(exprs)
    users: dict[RaggedLevel, list[Expr]] = {}
    for expr in exprs if products else ():
        cuts = (level for x in involved(expr) for levels in layout_of(x).axes for level in levels)
        for level in dict.fromkeys(level for level in cuts if isinstance(level, RaggedLevel)):
            users.setdefault(level, []).append(expr)
    if not users:
        return fusion
    # One counting gives the levels above its own too, as their counts must change together.
    for level in sorted(users, key=lambda level: len(level.above)):
        for outer in _levels_above(level):
            users[level] += users.pop(outer, [])
    fusion = Fusion.over(fusion.container, fusion.inputs(), exprs, fusion.outputs(), fusion)
    after: dict[Expr, list[Expr]] = {}
    for level, using in users.items():
        product = products[level.grouping]
        ends, build = operands(product)[2], Builder(fusion, product.source)
        ranks = {rank for e in using for x in involved(e) for rank in layout_of(x).mesh.ranks}
        everyone = DeviceMesh(sorted(ranks))
        ends = build.moved(ends, Layout.replicated(everyone, 1))
        counted = build.tensor(DataType.Int, (), Layout.replicated(everyone, 0))
        build.define(counted, ops.COUNT_ROWS, ends, attrs=RowCountAttrs(level, _rows(product)))
        fusion.add_output(counted)
        for expr in using:
            after.setdefault(expr, []).append(fusion.recorded[-1])
    added = fusion.recorded[len(exprs) :]
    return rewrite(fusion, Site.keep, order=deferring([*added, *exprs], after))


def _levels_above(level: RaggedLevel) -> list[RaggedLevel]:
    return [
        RaggedLevel(cut.axis, cut.ways, cut.block, level.grouping, level.above[:depth])
        for depth, cut in enumerate(level.above)
    ]


def row_counts(counting: RowCountAttrs, ends: Sequence[int], sizes: Sizes) -> dict[str, int]:
    """`ends` starts with a 0. The rows past the last group are the last rank's."""
    level, counts = counting.level, dict[str, int]()
    for outer in _levels_above(level)[-1:]:
        counts |= row_counts(replace(counting, level=outer), ends, sizes)
    for places in itertools.product(*(range(cut.ways) for cut in level.above)):
        at = {cut.axis: place for cut, place in zip(level.above, places, strict=True)}
        first, groups = 0, len(ends) - 1
        for cut in level.above:
            start, groups = evaluate_all(cut.kept(groups, at), {})
            first += start
        starts = (level.of_groups.kept(groups, {level.axis: n})[0] for n in range(level.ways))
        is_last = all(at[cut.axis] == cut.ways - 1 for cut in level.above)
        end = evaluate(counting.rows, sizes) if is_last else ends[first + groups]
        bounds = [*(ends[first + start] for start in evaluate_all(starts, {})), end]
        counts |= {str(x): bounds[n + 1] - bounds[n] for n, x in enumerate(level.row_counts(at))}
    return counts


def even_row_counts(countings: Sequence[Expr], sizes: Sizes) -> dict[str, int]:
    """What a plan shows, and what is bound until the first call has counted."""
    found: dict[str, int] = {}
    for expr in countings:
        attrs = expr.attrs_as(RowCountAttrs)
        rows, groups = evaluate_all((attrs.rows, *operands(expr)[0].extents), sizes)
        found |= row_counts(attrs, [rows * n // max(groups, 1) for n in range(groups + 1)], sizes)
    return found


def busiest_row_counts(countings: Sequence[Expr], sizes: Sizes) -> dict[str, int]:
    """For an estimate, which takes each rank to be the one that gets the most."""
    found: dict[str, int] = {}
    for expr in countings:
        rows = evaluate(expr.attrs_as(RowCountAttrs).rows, sizes)
        for name, count in even_row_counts([expr], sizes).items():
            found[name] = min(round(_BUSIEST_SHARE * count), rows)
    return found
