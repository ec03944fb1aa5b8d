"""Rounds a float32 sum over ranks before it is gathered, where it is only wanted as halves.

    all-reduce -> add bias -> cast    becomes    reduce-scatter -> add bias -> cast -> all-gather

That moves three quarters of the bytes, in two collectives. A ring gathers its sum already.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Requirement, Sizes, evaluate, exceeds, floor_div, product
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout
from shardfuse.ir.graph.loops import indices_of
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.tiling import canonical, has_window, is_ragged, stream_levels, ways
from shardfuse.ir.transforms.rewrite import Site, rewrite
from shardfuse.multidevice.cost import LARGEST_WHOLE_BYTES
from shardfuse.multidevice.scheduling.order import append_with_producers

# Uneven shards are padded, which with this many rows each adds at most an eighth.
_FEWEST_UNEVEN_ROWS = 8


@dataclass(frozen=True)
class _Chain:
    """From a collective to the cast that rounds its result."""

    exprs: Sequence[Expr]
    scattered: Layout


def gather_as_halves(
    fusion: Fusion, sizes: Sizes, guards: list[Requirement], placed: set[str]
) -> Fusion:
    """Takes a decomposed Fusion. Adds guards for the sizes at which the choice is a good one, and
    the gathered tensors' names to `placed`."""
    live, outputs = set(exprs := fusion.exprs()), set(fusion.outputs())
    chains: dict[Expr, _Chain] = {}
    for expr in filter(_leaves_whole_sums, exprs):
        path = _path_to_halves(expr, live, outputs)
        if path and path[-1] not in chains and (scattered := _scattered(expr, sizes, guards)):
            chains |= dict.fromkeys(path, _Chain(path, scattered))
    if not chains:
        return fusion
    shards: dict[Val, TensorView] = {}

    def rule(site: Site) -> None:
        if (chain := chains.get(site.expr)) is None:
            return site.keep()
        (result,) = tensors(site.outputs)
        if site.expr is chain.exprs[0]:
            shards[result] = _scatter(site, chain.scattered)
            return
        build, layout = site.build, chain.scattered
        inputs = [shards.get(x) or _cut(build, x, layout, result) for x in site.inputs]
        shards[result] = build.tensor(result.data_type, result.extents, layout)
        site.keep(inputs, [shards[result]])
        if site.expr is chain.exprs[-1]:
            build.define(result, ops.SET, shards.pop(result))

    placed.update(chain.exprs[-1].outputs[0].name for chain in chains.values())
    return rewrite(fusion, rule, order=_staggered(exprs, chains))


def _leaves_whole_sums(expr: Expr) -> bool:
    """Whether it is an all-reduce of float32, or the gather that ends a ring of one."""
    if expr.op not in (ops.SUM, ops.SET) or expr.outputs[0].data_type is not DataType.Float:
        return False
    if not is_resharding(expr):
        return False
    source, target = layout_of(operands(expr)[0]), layout_of(results(expr)[0])
    if expr.op is ops.SUM:
        return Layout(source.mesh, source.axes[len(expr.axes) :]) == target
    return any(level.ring for level in source.streams) and target.contains(source)


def _path_to_halves(start: Expr, live: Collection[Expr], outputs: Collection[Val]) -> list[Expr]:
    """Empty unless nothing else reads the values on the way."""
    path, (whole,) = [start], results(start)
    while (value := path[-1].outputs[0]).data_type is DataType.Float:
        uses = [use for use in value.consumers if use in live]
        if value in outputs or len(uses) != 1 or uses[0].op not in (ops.SET, ops.ADD, ops.CAST):
            return []
        (made,) = results(uses[0])
        if indices_of(uses[0].scope) != indices_of(start.scope):
            return []
        if (made.extents, layout_of(made)) != (whole.extents, layout_of(whole)):
            return []
        path += uses
    return path if value.data_type.is_half else []


def _scattered(collective: Expr, sizes: Sizes, guards: list[Requirement]) -> Layout | None:
    """Along the outermost axis that cuts well, which spares a copy. None if that would not pay."""
    source, (total,) = layout_of(operands(collective)[0]), results(collective)
    if collective.op is ops.SET:
        return source
    layout, team = layout_of(total), sum(source.axes[: len(collective.axes)], ())
    steps = [math.prod(level.ways for level in stream_levels(held)) for held in layout.axes]
    pieces = [ways(held) * count for held, count in zip(layout.axes, steps, strict=True)]
    nbytes = product(total.extents) * total.data_type.itemsize
    if not exceeds(nbytes, LARGEST_WHOLE_BYTES * math.prod(pieces), sizes, guards):
        return None
    for axis, (held, length) in enumerate(zip(layout.axes, total.extents, strict=True)):
        if has_window(held) or is_ragged(held):
            continue
        count = pieces[axis] * ways(team)
        if not exceeds(length, _FEWEST_UNEVEN_ROWS * count - 1, sizes, guards):
            if evaluate(length, sizes) % count:
                continue
            guards.append(Requirement(floor_div(length, count) * count, length, equal=True))
        levels = canonical((*held, *team), length)
        if levels[: len(held)] == held:
            return layout.with_axis(axis, levels)
    return None


def _scatter(site: Site, layout: Layout) -> TensorView:
    (source,), (total,) = tensors(site.inputs), tensors(site.outputs)
    if site.expr.op is ops.SET:
        return source
    set_layout(total, layout, layout_of(source).axes[: len(site.expr.axes)])
    site.keep()
    return total


def _cut(build: Builder, addend: Val, layout: Layout, total: TensorView) -> Val:
    """A rank's share of what is added to the sum. An axis that broadcasts stays whole."""
    if not isinstance(addend, TensorView):
        return addend
    first = total.ndim - addend.ndim
    axes = zip(addend.extents, total.extents[first:], layout.axes[first:], strict=True)
    cuts = tuple(() if size == 1 != whole else levels for size, whole, levels in axes)
    return build.moved(addend, Layout(layout.mesh, cuts))


def _staggered(exprs: Sequence[Expr], chains: dict[Expr, _Chain]) -> list[Expr]:
    """A sum is gathered when it is needed, or else just before the next one starts.

    So gradients make both trips while later ones are computed:

        mm0  scatter0  mm1  gather0  scatter1  mm2  gather1  scatter2  gather2
    """
    ordered: dict[Expr, None] = {}
    deferred: dict[Expr, None] = {}
    for before, expr in zip([exprs[0], *exprs], exprs, strict=False):
        if expr.scope != before.scope:
            append_with_producers(ordered, deferred)
        follows = expr.op.passes_values_on and expr.inputs[0].producer in deferred
        if expr in chains and expr is chains[expr].exprs[0]:
            append_with_producers(ordered, deferred)
            append_with_producers(ordered, [expr])
            deferred = dict.fromkeys(x for x in chains[expr].exprs[1:] if x.scope == expr.scope)
        elif expr in deferred or (follows and not is_resharding(expr)):
            deferred[expr] = None
        else:
            append_with_producers(ordered, [expr])
    append_with_producers(ordered, deferred)
    return list(ordered)
