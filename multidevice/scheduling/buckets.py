"""Lets small all-reduces that do not depend on one another travel in one buffer.

a -> all-reduce -> a'         a --+                          +-> a'
b -> all-reduce -> b'         b --+-> pack -> all-reduce -> -+-> b'
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.extent import Extent, Sizes, evaluate, product
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import operands, results, tensors
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.shapes import Attrs, Reduced
from shardfuse.ir.tiling import is_ragged
from shardfuse.ir.transforms.rewrite import Site, deferring, rewrite

# Copying more than this takes longer than starting a collective of its own.
LARGEST_MEMBER_BYTES = 1 << 18


def bucket_all_reduces(fusion: Fusion, sizes: Sizes) -> Fusion:
    """Takes and returns a decomposed Fusion. `sizes` only choose; the result is right for any."""
    rounds = _rounds_after(fusion)
    teams: dict[Hashable, list[Expr]] = {}
    # A stream's collectives, and those that it waits for, stay where they are.
    early = set(fusion.ancestors(x for x in fusion.tensors() if layout_of(x).streams))
    for expr in fusion.exprs():
        if expr not in early and (team := _team_of_small_all_reduce(expr, sizes)):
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
    exprs = deferring(fusion.exprs(), after)
    ordered = Fusion.over(fusion.container, fusion.inputs(), exprs, fusion.outputs(), fusion)
    return rewrite(ordered, rule, fusion.container.fork())[0]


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


def _team_of_small_all_reduce(expr: Expr, sizes: Sizes) -> Hashable:
    if expr.op.kind is not ops.OpKind.REDUCTION or not is_resharding(expr):
        return None
    shares, parts = operands(expr)[0], len(expr.attrs.axes)
    source = layout_of(shares)
    if Layout(source.mesh, source.axes[parts:]) != layout_of(results(expr)[0]):
        return None
    if any(map(is_ragged, source.axes)):
        return None
    if evaluate(_room(expr), sizes) * shares.data_type.itemsize > LARGEST_MEMBER_BYTES:
        return None
    return expr.op, shares.data_type, source.mesh, source.axes[:parts]


def _room(all_reduce: Expr) -> Extent:
    """Every cut gives the first rank the most."""
    layout = layout_of(result := results(all_reduce)[0])
    return product(layout.local_shape(result.extents, layout.mesh.ranks[0]))


def _record_bucket(members: Sequence[Site]) -> None:
    """The buffer has no layout along other mesh axes: only the team ever compares its copies."""
    last, rooms = members[-1], tuple(_room(member.expr) for member in members)
    shares, expr, parts = tensors(last.inputs)[0], last.expr, len(last.expr.attrs.axes)
    mesh, cuts, counts = (
        layout_of(shares).mesh,
        layout_of(shares).axes[:parts],
        shares.extents[:parts],
    )
    dtype, length = shares.data_type, sum(rooms)
    pieces = (member.inputs[0] for member in members)
    attrs = Attrs(offsets=rooms, count=parts + 1)
    packed = last.temporary(dtype, (*counts, length), ops.PACK_SHARDS, *pieces, attrs=attrs)
    set_layout(packed, Layout(mesh, (*cuts, ())))
    joined = last.fusion.new_tensor(dtype, (*map(Reduced, counts), length))
    set_layout(joined, Layout.replicated(mesh, 1), cuts)
    source = f"{expr.source}, packed with {len(members) - 1} more"
    last.fusion.append(expr.op, [packed], [joined], expr.attrs, source)
    start: Extent = 0
    for member, room in zip(members, rooms, strict=True):
        (result,) = tensors(member.outputs)
        set_layout(result, layout_of(result))  # its reduction axes no longer say anything
        member.define(result, ops.UNPACK_SHARD, joined, attrs=Attrs(offsets=(start,)))
        start += room
