"""Spares attention the copies of key heads that are repeated for groups of query heads.

The op then takes the heads as two axes, and its backward sums over a group by itself:

    queries          [b, h, s, d]  ->  [b, h / g, g, s, d]
    keys and values  [b, h, s, d]  ->  [b, h / g, 1, s, d]

That needs each rank to hold whole groups, so it waits until the shardings are known.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shardfuse.ir import ops
from shardfuse.ir.extent import Shape
from shardfuse.ir.graph.fusion import Fusion, Readers
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import (
    TensorView,
    before_sets,
    involved,
    operands,
    results,
    tensors,
)
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.shapes import with_size
from shardfuse.ir.tiling import unflatten
from shardfuse.ir.transforms.rewrite import Site, rewrite
from shardfuse.multidevice.decomposition.ring_attention import roles_of


@dataclass(frozen=True)
class _Grouped:
    sources: dict[int, TensorView]  # by slot, what the keys and the values repeat
    forms: list[tuple[Shape, Layout]]  # of each operand, then each result
    sums: dict[Expr, int]  # each sum over a group, with the result that will have it


def share_key_heads(fusion: Fusion) -> Fusion:
    """Takes and returns a propagated Fusion."""
    readers = fusion.readers()
    chosen = {expr: grouped for expr in fusion.exprs() if (grouped := _grouped(expr, readers))}
    copies: dict[Val, TensorView] = {}
    summed: dict[Expr, TensorView] = {}

    def rule(site: Site) -> None:
        expr, build = site.expr, site.build
        copies.update(zip(operands(expr), tensors(site.inputs), strict=True))
        if grouped := chosen.get(expr):
            made = _record(site, grouped, {n: copies[x] for n, x in grouped.sources.items()})
            summed.update({total: made[place] for total, place in grouped.sums.items()})
        elif expr in summed:
            (total,) = tensors(site.outputs)
            part = build.cast(summed[expr], total.data_type)
            layout = layout_of(part).with_axis(part.ndim - 3)
            squeezed = build.record(ops.RESHAPE, part, shape=total.extents, layout=layout)
            site.build.define(total, ops.SET, squeezed)
        else:
            site.keep()

    return rewrite(fusion, rule) if chosen else fusion


def _record(site: Site, grouped: _Grouped, sources: Mapping[int, TensorView]) -> list[TensorView]:
    build, given = site.build, tensors(site.inputs)
    for slot, (shape, layout) in enumerate(grouped.forms[: len(given)]):
        if slot in sources:
            given[slot] = build.moved(build.cast(sources[slot], given[slot].data_type), layout)
        elif shape:
            given[slot] = build.record(ops.RESHAPE, given[slot], shape=shape, layout=layout)
    outputs = list(zip(tensors(site.outputs), grouped.forms[len(given) :], strict=True))
    made = [build.tensor(output.data_type, *form) for output, form in outputs]
    site.keep(given, made)
    for place in range(2 if site.expr.op is ops.ATTENTION else 1):
        site.build.define(site.outputs[place], ops.RESHAPE, made[place])
    return made


def _grouped(expr: Expr, readers: Readers) -> _Grouped | None:
    if expr.op not in (ops.ATTENTION, ops.ATTENTION_BACKWARD):
        return None
    key, value = map(_repeat_behind, operands(expr)[1:3])
    if key is None or value is None:
        return None
    repeats = {1: key, 2: value}
    shapes = {slot: results(repeat)[0].extents for slot, repeat in repeats.items()}
    sums: dict[Expr, int] = {}
    for slot in repeats if expr.op is ops.ATTENTION_BACKWARD else ():
        if total := _sum_over_groups(gradient := results(expr)[slot], shapes[slot], readers):
            sums[total] = slot
        elif readers[gradient]:
            return None
    roles = zip(involved(expr), roles_of(expr), strict=True)
    axis, heads = len(shapes[1]) - 4, shapes[1][-4:-2]
    forms = [_split(x, axis, heads, role in ("key", "value")) for x, role in roles]
    if None in forms or shapes[2][-4:-2] != heads:
        return None
    sources = {slot: operands(repeat)[0] for slot, repeat in repeats.items()}
    return _Grouped(sources, list(filter(None, forms)), sums)


def _repeat_behind(tensor: TensorView) -> Expr | None:
    """The expand in [.., n, 1, s, d] -> [.., n, g, s, d] -> [.., n * g, s, d].

    One cast may follow, as under autocast.
    """
    merge = before_sets(tensor).producer
    if merge is not None and merge.op is ops.CAST:
        merge = before_sets(operands(merge)[0]).producer
    if merge is None or merge.op is not ops.RESHAPE or tensor.ndim < 3:
        return None
    repeat = (repeated := operands(merge)[0]).producer
    if repeat is None or repeat.op is not ops.EXPAND or repeated.ndim != tensor.ndim + 1:
        return None
    shape, axis = repeated.extents, tensor.ndim - 3
    merges_heads = (shape[:axis], shape[-2:]) == (tensor.extents[:axis], tensor.extents[-2:])
    repeats_heads = operands(repeat)[0].extents == with_size(shape, axis + 1, 1)
    return repeat if merges_heads and repeats_heads else None


def _sum_over_groups(gradient: TensorView, shape: Shape, readers: Readers) -> Expr | None:
    """If that is all that becomes of the gradient."""
    tensor = gradient
    while len(readers[tensor]) == 1 and (reader := readers[tensor][0]) is not None:
        if reader.op is ops.SUM and tensor.extents == shape:
            return reader if reader.axes == (len(shape) - 3,) else None
        if reader.op not in (ops.SET, ops.RESHAPE, ops.CAST):
            break
        tensor = results(reader)[0]
        if tensor.data_type not in (gradient.data_type, gradient.data_type.widened):
            break
    return None


def _split(
    tensor: TensorView, axis: int, heads: Shape, is_shared: bool
) -> tuple[Shape, Layout] | None:
    """With the heads as two axes. None if a rank would have part of a group."""
    layout = layout_of(tensor)
    if not tensor.ndim:
        return (), layout
    sizes = (1, 1) if tensor.extents[axis] == 1 else heads
    if (cuts := unflatten(layout.axes[axis], sizes)) is None or cuts[1]:
        return None
    shape = with_size(tensor.extents, axis, sizes[0], 1 if is_shared else sizes[1])
    return shape, layout.with_axis(axis, *cuts)
