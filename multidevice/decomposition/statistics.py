"""Takes a softmax's or a variance's statistics from one pass over a shard, and one collective.

As written, the second reduction waits for the first to cross the ranks. Instead each rank centres
its shard on its own max or mean, and the ranks' pairs are merged:

    max = max(max_i)      sum of exp(x - max)   = sum(exps_i * exp(max_i - max))
    sum = sum(sum_i)      sum of (x - mean)^2   = sum(squares_i + count_i * (mean_i - mean)^2)
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Sizes, evaluate
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, operands, tensors
from shardfuse.ir.graph.values import Expr, Scalar, Val
from shardfuse.ir.ops.shapes import with_size
from shardfuse.ir.tiling import is_ragged, ways
from shardfuse.ir.transforms.rewrite import Site, rewrite
from shardfuse.multidevice.decomposition.stacking import builder_for, longest_shard, stacked
from shardfuse.multidevice.propagation.propagate import lay_out

_KEEPING_AN_AXIS = (ops.BROADCAST, ops.RESHAPE)


def merge_statistics(fusion: Fusion, sizes: Sizes) -> Fusion:
    """Takes and returns a propagated Fusion. `sizes` only choose; the result is right for any."""
    pairs = ((second, _first_pass(second)) for second in fusion.exprs())
    firsts = {second: first for second, first in pairs if first and _pays(first, sizes)}
    if not firsts:
        return fusion
    needed = set(firsts.values())
    merged: dict[Expr, TensorView] = {}

    def rule(site: Site) -> None:
        if site.expr in needed:
            merged[site.expr] = (_exponentials if site.expr.op is ops.MAX else _squares)(site)
        elif site.expr in firsts:
            site.build.define(site.outputs[0], ops.SET, merged[firsts[site.expr]])
        else:
            site.keep()

    return lay_out(rewrite(fusion, rule))


def _first_pass(second: Expr) -> Expr | None:
    """The max of x, for a sum of exp(x - max); the sum of x, for a sum of (x - mean)^2."""
    if second.op is not ops.SUM or len(second.axes) != 1:
        return None
    term = _made_by(second.inputs[0], ops.EXP, ops.MUL)
    centred = term and _made_by(term.inputs[0], ops.SUB)
    if term is None or centred is None or len(set(term.inputs)) > 1 or len(operands(centred)) < 2:
        return None
    (x, centre), (axis,) = operands(centred), second.axes
    if centre.extents != with_size(x.extents, axis, 1):
        return None
    statistic = _before_broadcast(centre)
    if term.op is ops.MUL:
        mean = _made_by(statistic, ops.DIV)
        if mean is None or _as_size(mean.inputs[1]) != x.extents[axis]:
            return None
        statistic = _before_broadcast(mean.inputs[0])
    first = _made_by(statistic, ops.MAX if term.op is ops.EXP else ops.SUM)
    return first if first and (first.inputs, first.attrs) == ((x,), second.attrs) else None


def _made_by(value: Val, *kinds: ops.Op) -> Expr | None:
    return value.producer if value.producer and value.producer.op in kinds else None


def _before_broadcast(value: Val) -> Val:
    while view := _made_by(value, *_KEEPING_AN_AXIS):
        value = view.inputs[0]
    return value


def _as_size(value: Val) -> object:
    while cast := _made_by(value, ops.CAST):
        value = cast.inputs[0]
    return value.value if isinstance(value, Scalar) else None


def _pays(first: Expr, sizes: Sizes) -> bool:
    """Every rank receives every rank's pair, which must be less than a shard."""
    x, (axis,) = operands(first)[0], first.axes
    levels = layout_of(x).axes[axis]
    ranks = 1 if is_ragged(levels) else ways(levels)
    is_wide = x.data_type in (DataType.Float, DataType.Double)
    return is_wide and 1 < ranks < evaluate(longest_shard(x, axis), sizes)


class _Rows:
    """Arithmetic on tensors that have an axis for the ranks, and then one for a shard."""

    def __init__(self, site: Site) -> None:
        self.build: Builder = builder_for(site)
        (self.x,), (self.axis,) = tensors(site.inputs), site.expr.axes
        (self._result,) = tensors(site.outputs)

    def __call__(self, op: ops.Op, *inputs: Val | float) -> TensorView:
        dtype = self.x.data_type
        given = (v if isinstance(v, Val) else self.build.constant(v, dtype) for v in inputs)
        return self.build.record(op, *given, dtype=DataType.Bool if op is ops.EQ else dtype)

    def reduced(self, op: ops.Op, tensor: TensorView, over_ranks: bool = False) -> TensorView:
        axis = self.axis + (not over_ranks)
        total = self.build.reduce(op, tensor, axis)
        return self.build.record(ops.BROADCAST, total, shape=with_size(tensor.extents, axis, 1))

    def all_gathered(self, own: Sequence[TensorView]) -> list[TensorView]:
        together = self.build.cat(own, self.axis + 1)
        gathered = self.build.moved(together, layout_of(self.x).with_axis(self.axis, (), ()))
        return [self.build.narrow(gathered, self.axis + 1, n, 1) for n in range(len(own))]

    def finish(self, first: TensorView, second: TensorView) -> TensorView:
        self.build.define(self._result, ops.SET, self.build.reshape(first, self._result.extents))
        return self.build.reshape(second, self._result.extents)


def _exponentials(site: Site) -> TensorView:
    rows = _Rows(site)
    shards = stacked(rows.build, rows.x, rows.axis, -math.inf)
    peak = rows.reduced(ops.MAX, shards)
    # A shard that is empty, or all -inf, adds nothing.
    centre = rows(ops.WHERE, rows(ops.EQ, peak, -math.inf), 0, peak)
    own = rows.reduced(ops.SUM, rows(ops.EXP, rows(ops.SUB, shards, centre)))
    peaks, sums = rows.all_gathered([peak, own])
    highest = rows.reduced(ops.MAX, peaks, over_ranks=True)
    rescaled = rows(ops.MUL, sums, rows(ops.EXP, rows(ops.SUB, peaks, highest)))
    return rows.finish(highest, rows.reduced(ops.SUM, rescaled, over_ranks=True))


def _squares(site: Site) -> TensorView:
    rows = _Rows(site)
    build, x, axis, layout = rows.build, rows.x, rows.axis, layout_of(rows.x)
    shards = stacked(build, x, axis, 0)
    shape = with_size((1,) * x.ndim, axis, x.extents[axis])
    ones = build.record(ops.FULL, build.constant(1, x.data_type), shape=shape)
    set_layout(ones, Layout.replicated(layout.mesh, x.ndim).with_axis(axis, layout.axes[axis]))
    is_held = stacked(build, ones, axis, 0)
    count, total = (rows.reduced(ops.SUM, tensor) for tensor in (is_held, shards))
    mean = rows(ops.DIV, total, rows(ops.MAXIMUM, count, 1))
    deviation = rows(ops.MUL, rows(ops.SUB, shards, mean), is_held)
    # Beside the squares goes what rounding the mean has left, or a large mean would spoil them.
    own = [rows.reduced(ops.SUM, t) for t in (deviation, rows(ops.MUL, deviation, deviation))]
    count = build.record(ops.EXPAND, count, shape=total.extents)
    counts, totals, leftovers, squares = rows.all_gathered([count, total, *own])
    whole, size = (rows.reduced(ops.SUM, tensor, over_ranks=True) for tensor in (totals, counts))
    means = rows(ops.DIV, totals, rows(ops.MAXIMUM, counts, 1))
    gap = rows(ops.SUB, means, rows(ops.DIV, whole, size))
    shift = rows(ops.ADD, rows(ops.MUL, counts, gap), rows(ops.MUL, leftovers, 2))
    moved = rows(ops.ADD, squares, rows(ops.MUL, gap, shift))
    return rows.finish(whole, rows.reduced(ops.SUM, moved, over_ranks=True))
