"""Attention over a sharded sequence. Queries stay, and blocks of keys and values go round a ring.

Each step gives an output and a log-sum-exp for one block, and those merge exactly. The next block
is on its way meanwhile, so a rank holds at most two that are not its own. In the backward, the
gradients of a block follow it round, and are home after the last step.

Under a causal mask, the rank with the last queries would do nearly twice the mean work. So the
positions of a long sequence are first dealt out in turn, and each block is then half masked:

    in blocks   000011112222        in stripes   012012012012
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Shape
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.loops import RING_INDEX, Loop, Task
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import ParallelType
from shardfuse.ir.ops.attention_roles import SAVED, operand_roles, result_roles
from shardfuse.ir.ops.attrs import AttentionAttrs, Attrs
from shardfuse.ir.tiling import LocalLevel, MeshLevel, StreamLevel, Tiling, mesh_axes
from shardfuse.multidevice.propagation.propagate import by_priority

# Up to this many positions, dealing them out takes longer than the work that it spreads.
_LONGEST_UNBALANCED = 255
# Takes the step, its keys and values, and the totals so far. Returns the new totals.
Step = Callable[["_Recorder", Extent, list[TensorView], list[TensorView]], list[TensorView]]


@dataclass(frozen=True)
class Ring:
    """`placed` has a layout for each operand. `blocks` cuts the keys, or each of `stripes`."""

    placed: list[Layout]
    blocks: MeshLevel
    stripes: Tiling


def roles_of(expr: Expr) -> tuple[str, ...]:
    """Of an attention op's operands, then of its results."""
    is_backward = expr.op is ops.ATTENTION_BACKWARD
    has_seed = bool(expr.attrs_as(AttentionAttrs).dropout)
    return *operand_roles(len(expr.inputs), is_backward, has_seed), *result_roles(is_backward)


def ring_for(
    expr: Expr, layouts: Mapping[TensorView, Layout], exceeds: Callable[[Extent, int], bool]
) -> Ring | None:
    """None unless one mesh axis shards the queries, and the op cannot run on its shards."""
    if expr.op not in (ops.ATTENTION, ops.ATTENTION_BACKWARD):
        return None
    query, key, *_ = given = operands(expr)
    mesh, axis, is_backward = layouts[query].mesh, query.ndim - 2, expr.op is not ops.ATTENTION
    rows, keys = layouts[query].axes[axis], layouts[key].axes[axis]
    if len(along := mesh_axes(rows)) != 1 or 1 in (query.extents[axis], key.extents[axis]):
        return None
    if not (keys or expr.attrs_as(AttentionAttrs).causal or is_backward):
        return None

    plain = MeshLevel(along[0], mesh.axis_size(along[0]))
    longest = max(_LONGEST_UNBALANCED, plain.ways)
    is_striped = expr.attrs_as(AttentionAttrs).causal
    is_striped = is_striped and all(exceeds(x.extents[axis], longest) for x in (query, key))
    stripes: Tiling = (LocalLevel(plain.ways),) * is_striped

    def as_blocks(levels: Tiling) -> MeshLevel:
        if is_striped or len(levels) != 1 or type(own := levels[0]) is not MeshLevel:
            return plain
        # The keys may come from another mesh, where this axis has another size.
        return own if (own.axis, own.ways) == (plain.axis, plain.ways) else plain

    assignment = Assignment.unsharded(expr, mesh)
    for slot, layout in by_priority(expr, layouts):
        # An axis of size 1 could not stay sharded through the merge's broadcast.
        batch = zip(layout.axes[:axis], query.extents, strict=False)
        heads = (() if n == 1 or along[0] in mesh_axes(levels) else levels for levels, n in batch)
        assignment = assignment.following(slot, Layout(layout.mesh, (*heads, (), ())))
    of_queries, of_keys = (*stripes, as_blocks(rows)), (*stripes, as_blocks(keys)) if keys else ()
    placed = list(map(assignment.layout, range(len(given))))
    for slot, (tensor, role) in enumerate(zip(given, roles_of(expr), strict=False)):
        if tensor.ndim and tensor.extents[axis] != 1:
            cut: Tiling = of_keys if role in ("key", "value") else of_queries
            placed[slot] = placed[slot].with_axis(axis, cut)
    return Ring(placed, as_blocks(keys), stripes)


def record_ring(
    build: Builder, expr: Expr, ring: Ring, placed: Sequence[TensorView]
) -> list[TensorView]:
    """Returns the Expr's results, widened."""
    given = dict(zip(roles_of(expr), placed, strict=False))
    masks, seeds = ([given[role]] if role in given else [] for role in ("mask", "seed"))
    recorder = _Recorder(build, expr.attrs, ring, placed[:3], masks, seeds)
    forward = [given[role] for role in SAVED if role in given] or recorder.forward()
    return recorder.backward(given["gradient"], *forward) if "gradient" in given else forward


@dataclass(frozen=True)
class _Recorder:
    build: Builder
    attrs: Attrs
    ring: Ring
    heads: Sequence[TensorView]  # the query, the key and the value
    masks: Sequence[TensorView]
    seeds: Sequence[TensorView]

    def forward(self) -> list[TensorView]:
        output, *sums = self._go_round(_Recorder._attend)
        return [output, self._log_sum(*sums) if sums[1:] else sums[0]]

    def backward(self, gradient: TensorView, *forward: TensorView) -> list[TensorView]:
        differentiate = partial(_Recorder._differentiate, given=[gradient, *forward])
        of_query, *others = self._go_round(differentiate)
        cuts = (*self.ring.stripes, self.ring.blocks)
        home = (layout_of(x).with_axis(x.ndim - 2, cuts) for x in others)
        return [of_query, *map(self.build.moved, others, home)]

    def _attend(
        self, step: Extent, pair: list[TensorView], merged: list[TensorView]
    ) -> list[TensorView]:
        query, _, value = self.heads
        rows, layout = query.extents[:-1], layout_of(query)
        has_counts = any(mask.data_type.is_floating for mask in self.masks)
        made = [self._wide((*rows, value.extents[-1]), layout)]
        made += [self._wide(rows, layout.with_axis(len(rows))) for _ in range(1 + has_counts)]
        self._append(ops.ATTENTION_BLOCK, [query, *pair, *self._masks(step), *self.seeds], made)
        return self._merged(merged, made) if merged else made

    def _differentiate(
        self,
        step: Extent,
        pair: list[TensorView],
        totals: list[TensorView],
        given: list[TensorView],
    ) -> list[TensorView]:
        query = self.heads[0]
        totals = [*totals[:1], *(self._at_step(x, -2, step) for x in totals[1:])]
        made = [self._wide(x.extents, layout_of(x)) for x in (query, *pair)]
        inputs = [query, *pair, *given, *self._masks(step), *self.seeds]
        self._append(ops.ATTENTION_BLOCK_BACKWARD, inputs, made)
        sums = (self.build.pointwise(ops.ADD, *both) for both in zip(totals, made, strict=True))
        return list(sums) if totals else made

    def _go_round(self, work: Step) -> list[TensorView]:
        """The first step has no totals yet, and the last sends nothing. The others are a loop."""
        last, travel = self.ring.blocks.ways - 1, bool(layout_of(self.heads[1]).axes[-2])

        def take(at: _Recorder, step: Extent, state: list[TensorView]) -> list[TensorView]:
            """The state is the step's keys and values, if they travel, and then the totals."""
            pair, totals = (state[:2], state[2:]) if travel else ([], state)
            ahead = [at._at_step(x, -2, step + 1) for x in pair if step != last]
            pair = pair or [at._at_step(x, -2, step) for x in self.heads[1:]]
            return [*ahead, *work(at, step, pair, totals)]

        state = take(self, 0, [self._at_step(x, -2, 0) for x in self.heads[1:] if travel])
        if last == 2:
            state = take(self, 1, state)
        elif last > 2:
            loop = Loop.over(RING_INDEX, range(1, last))
            build = replace(self.build, scope=(Task(loop),))
            carried = [build.carry(x, _later(layout_of(x), loop.step - 1)) for x in state]
            values = take(replace(self, build=build), loop.step, carried)
            pairs = zip(carried, values, strict=True)
            state = [build.hand_on(*pair, {loop.index: last - 1}) for pair in pairs]
        return take(self, last, state)

    def _masks(self, step: Extent) -> list[TensorView]:
        return [m if m.extents[-1] == 1 else self._at_step(m, -1, step) for m in self.masks]

    def _at_step(self, tensor: TensorView, axis: int, step: Extent) -> TensorView:
        blocks = self.ring.blocks
        level = StreamLevel(ParallelType.stream, blocks.ways, blocks.block, step, blocks.axis)
        cuts = (*self.ring.stripes, level)
        return self.build.moved(tensor, layout_of(tensor).with_axis(tensor.ndim + axis, cuts))

    def _merged(self, *blocks: Sequence[TensorView]) -> list[TensorView]:
        """A query that has seen no key has an output of 0, and a log-sum-exp of -inf.

        A count is kept apart from its log-sum-exp, in which finfo.min would drown it.
        """
        build, (outputs, sums, *counts) = self.build, zip(*blocks, strict=True)
        apply, dtype = build.pointwise, sums[0].data_type

        def replaced(tensor: TensorView, old: float, new: float) -> TensorView:
            old_value, new_value = (build.fusion.constant(dtype, x) for x in (old, new))
            is_old = apply(ops.EQ, tensor, old_value, dtype=DataType.Bool)
            return apply(ops.WHERE, is_old, new_value, tensor)

        centre = replaced(peak := apply(ops.MAXIMUM, *sums), -math.inf, 0.0)
        weights = [apply(ops.EXP, apply(ops.SUB, own, centre)) for own in sums]
        if counts:
            weights = [apply(ops.MUL, *both) for both in zip(weights, counts[0], strict=True)]
        total = apply(ops.ADD, *weights)
        divisor, shape, terms = replaced(total, 0.0, 1.0), (*total.extents, 1), []
        for output, weight in zip(outputs, weights, strict=True):
            share = apply(ops.DIV, weight, divisor)
            spread = build.record(ops.BROADCAST, share, shape=shape, layout=layout_of(output))
            terms.append(apply(ops.MUL, output, spread))
        output = apply(ops.ADD, *terms)
        return [output, peak, total] if counts else [output, self._log_sum(centre, total)]

    def _log_sum(self, centre: TensorView, total: TensorView) -> TensorView:
        apply = self.build.pointwise
        return apply(ops.ADD, apply(ops.BY_NAME["log"], total), centre)

    def _wide(self, shape: Shape, layout: Layout) -> TensorView:
        return self.build.tensor(self.heads[0].data_type.widened, shape, layout)

    def _append(self, op: ops.Op, inputs: list[TensorView], outputs: list[TensorView]) -> None:
        self.build.fusion.append(
            op, inputs, outputs, self.attrs, self.build.source, self.build.scope
        )


def _later(layout: Layout, steps: Extent) -> Layout:
    def moved(levels: Tiling) -> Tiling:
        return tuple(
            replace(x, step=x.step + steps) if isinstance(x, StreamLevel) else x for x in levels
        )

    return Layout(layout.mesh, tuple(map(moved, layout.axes)))
