"""Lets small all-reduces that do not depend on one another travel in one buffer.

a -> all-reduce -> a'         a --+                          +-> a'
b -> all-reduce -> b'         b --+-> pack -> all-reduce -> -+-> b'
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.extent import Extent, Sizes, product
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import operands, results, tensors
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.attrs import PackAttrs, SliceAttrs
from shardfuse.ir.ops.shapes import Reduced
from shardfuse.ir.tiling import is_ragged
from shardfuse.ir.transforms.rewrite import Site, deferring, rewrite
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.cost import largest_bucketed_bytes, link_along, shard_bytes


def bucket_all_reduces(fusion: Fusion, sizes: Sizes, cluster: Cluster) -> Fusion:
    """Takes and returns a decomposed Fusion. `sizes` only choose; the result is right for any."""
    rounds = _rounds_after(fusion)
    teams: dict[Hashable, list[Expr]] = {}
    # A loop's collectives, and those that a loop or a ring waits for, stay where they are.
    looped = (
        x for x in fusion.tensors() if (x.producer and x.producer.scope) or layout_of(x).streams
    )
    early = set(fusion.ancestors(looped))
    for expr in fusion.exprs():
        if expr not in early and (team := _team_of_small_all_reduce(expr, sizes, cluster)):
            teams.setdefault((rounds[expr], team), []).append(expr)
    buckets = {expr: members for members in teams.values() if members[1:] for expr in members}
    if not buckets:
        return fusion
    sites: dict[Expr, Site] = {}

    def rule(site: Site) -> None:
        sites[site.expr] = site
        if site.expr not in buckets:
            site.keep()
        elif all(member in sites for member in buckets[site.expr]):
            _record_bucket([sites[member] for member in buckets[site.expr]])

    # A bucket's members are all there before anything reads one's result.
    after: dict[Expr, list[Expr]] = {}
    for expr, members in buckets.items():
        for reader in expr.outputs[0].consumers:
            after.setdefault(reader, []).extend(members)
    return rewrite(fusion, rule, order=deferring(fusion.exprs(), after))


def _rounds_after(fusion: Fusion) -> dict[Expr, int]:
    """The longest chain of collectives from each Expr on. Collectives that tie are independent."""
    rounds: dict[Expr, int] = {}
    needed_before: dict[Val, int] = {}
    for expr in reversed(fusion.exprs()):
        later = max(needed_before.get(value, 0) for value in expr.outputs)
        rounds[expr] = later + is_resharding(expr)
        for value in expr.inputs:
            needed_before[value] = max(needed_before.get(value, 0), rounds[expr])
    return rounds


def _team_of_small_all_reduce(expr: Expr, sizes: Sizes, cluster: Cluster) -> Hashable:
    if expr.op.kind is not ops.OpKind.REDUCTION or not is_resharding(expr):
        return None
    shares, parts = operands(expr)[0], len(expr.axes)
    source = layout_of(shares)
    if Layout(source.mesh, source.axes[parts:]) != layout_of(results(expr)[0]):
        return None
    if any(map(is_ragged, source.axes)):
        return None
    link = link_along(cluster, source.mesh, Layout(source.mesh, source.axes[:parts]).mesh_axes)
    if shard_bytes(results(expr)[0], sizes) > largest_bucketed_bytes(cluster, link):
        return None
    return expr.op, shares.data_type, source.mesh, source.axes[:parts]


def _record_bucket(members: Sequence[Site]) -> None:
    """The buffer has no layout along other mesh axes: only the team ever compares its copies."""
    last, totals = members[-1], [results(member.expr)[0] for member in members]
    rooms = tuple(product(layout_of(total).largest_shape(total.extents)) for total in totals)
    shares, expr, parts = tensors(last.inputs)[0], last.expr, len(last.expr.axes)
    mesh, cuts = layout_of(shares).mesh, layout_of(shares).axes[:parts]
    dtype, counts, length = shares.data_type, shares.extents[:parts], sum(rooms)
    packed = last.build.tensor(dtype, (*counts, length), Layout(mesh, (*cuts, ())))
    pieces = (member.inputs[0] for member in members)
    last.build.define(packed, ops.PACK_SHARDS, *pieces, attrs=PackAttrs(rooms, parts + 1))
    domain = (*map(Reduced, counts), length)
    joined = last.build.tensor(dtype, domain, Layout.replicated(mesh, 1), cuts)
    source = f"{expr.source}, packed with {len(members) - 1} more"
    last.fusion.append(expr.op, [packed], [joined], expr.attrs, source)
    start: Extent = 0
    for member, room in zip(members, rooms, strict=True):
        (result,) = tensors(member.outputs)
        set_layout(result, layout_of(result))  # its reduction axes no longer say anything
        member.build.define(result, ops.UNPACK_SHARD, joined, attrs=SliceAttrs((start,)))
        start += room
