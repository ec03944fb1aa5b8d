"""Attention over a sharded sequence. Queries stay, and blocks of keys and values go round a ring.

Each step gives an output and a log-sum-exp for one block, and those merge exactly. The next block
is on its way meanwhile, so a rank holds at most two that are not its own. In the backward, the
gradients of a block follow it round, and are home after the last step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Shape
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import ParallelType
from shardfuse.ir.ops.attention_roles import SAVED, operand_roles, result_roles
from shardfuse.ir.ops.attrs import AttentionAttrs, Attrs
from shardfuse.ir.tiling import MeshLevel, StreamLevel, Tiling, mesh_axes
from shardfuse.multidevice.propagation.propagate import by_priority


@dataclass(frozen=True)
class Ring:
    """`placed` has a layout for each operand, and `blocks` cuts the keys."""

    placed: list[Layout]
    blocks: MeshLevel


def roles_of(expr: Expr) -> tuple[str, ...]:
    """Of an attention op's operands, then of its results."""
    is_backward = expr.op is ops.ATTENTION_BACKWARD
    has_seed = bool(expr.attrs_as(AttentionAttrs).dropout)
    return *operand_roles(len(expr.inputs), is_backward, has_seed), *result_roles(is_backward)


def ring_for(expr: Expr, layouts: Mapping[TensorView, Layout]) -> Ring | None:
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

    def as_blocks(levels: Tiling) -> MeshLevel:
        plain = MeshLevel(along[0], mesh.axis_size(along[0]))
        if len(levels) != 1 or type(own := levels[0]) is not MeshLevel:
            return plain
        # The keys may come from another mesh, where this axis has another size.
        return own if (own.axis, own.ways) == (plain.axis, plain.ways) else plain

    assignment = Assignment.unsharded(expr, mesh)
    for slot, layout in by_priority(expr, layouts):
        # An axis of size 1 could not stay sharded through the merge's broadcast.
        batch = zip(layout.axes[:axis], query.extents, strict=False)
        heads = (() if n == 1 or along[0] in mesh_axes(levels) else levels for levels, n in batch)
        assignment = assignment.following(slot, Layout(layout.mesh, (*heads, (), ())))
    of_queries, of_keys = (as_blocks(rows),), (as_blocks(keys),) if keys else ()
    placed = list(map(assignment.layout, range(len(given))))
    for slot, (tensor, role) in enumerate(zip(given, roles_of(expr), strict=False)):
        if tensor.ndim and tensor.extents[axis] != 1:
            cut = of_keys if role in ("key", "value") else of_queries
            placed[slot] = placed[slot].with_axis(axis, cut)
    return Ring(placed, as_blocks(keys))


def record_ring(
    build: Builder, expr: Expr, ring: Ring, placed: Sequence[TensorView]
) -> list[TensorView]:
    """Returns the Expr's results, widened."""
    given = dict(zip(roles_of(expr), placed, strict=False))
    masks, seeds = ([given[role]] if role in given else [] for role in ("mask", "seed"))
    recorder = _Recorder(build, expr.attrs, ring.blocks, placed[:3], masks, seeds)
    forward = [given[role] for role in SAVED if role in given] or recorder.forward()
    return recorder.backward(given["gradient"], *forward) if "gradient" in given else forward


@dataclass(frozen=True)
class _Recorder:
    build: Builder
    attrs: Attrs
    blocks: MeshLevel
    heads: Sequence[TensorView]  # the query, the key and the value
    masks: Sequence[TensorView]
    seeds: Sequence[TensorView]

    def forward(self) -> list[TensorView]:
        query, _, value = self.heads
        rows, layout, merged = query.extents[:-1], layout_of(query), list[TensorView]()
        has_counts = any(mask.data_type.is_floating for mask in self.masks)
        for pair, masks in self._steps():
            made = [self._wide((*rows, value.extents[-1]), layout)]
            made += [self._wide(rows, layout.with_axis(len(rows))) for _ in range(1 + has_counts)]
            self._append(ops.ATTENTION_BLOCK, [query, *pair, *masks, *self.seeds], made)
            merged = self._merged(merged, made) if merged else made
        return [merged[0], self._log_sum(*merged[1:])] if has_counts else merged

    def backward(self, gradient: TensorView, *forward: TensorView) -> list[TensorView]:
        build, query, totals = self.build, self.heads[0], list[TensorView]()
        for step, (pair, masks) in enumerate(self._steps()):
            made = [self._wide(x.extents, layout_of(x)) for x in (query, *pair)]
            inputs = [query, *pair, gradient, *forward, *masks, *self.seeds]
            self._append(ops.ATTENTION_BLOCK_BACKWARD, inputs, made)
            if totals:
                made = [build.pointwise(ops.ADD, *both) for both in zip(totals, made, strict=True)]
            totals = [made[0], *(self._at_step(x, -2, step + 1) for x in made[1:])]
        home = (layout_of(x).with_axis(x.ndim - 2, (self.blocks,)) for x in totals[1:])
        return [totals[0], *map(build.moved, totals[1:], home)]

    def _steps(self) -> Iterator[tuple[list[TensorView], list[TensorView]]]:
        """Each step's keys and values, and its part of the mask."""
        _, *given = self.heads
        travel = bool(layout_of(given[0]).axes[-2])
        pair = [self._at_step(x, -2, 0) for x in given]
        for step in range(self.blocks.ways):
            later = (pair if travel else given) if step + 1 < self.blocks.ways else []
            ahead = [self._at_step(x, -2, step + 1) for x in later]
            masks = [m if m.extents[-1] == 1 else self._at_step(m, -1, step) for m in self.masks]
            yield pair, masks
            pair = ahead

    def _at_step(self, tensor: TensorView, axis: int, step: int) -> TensorView:
        along, count, block = self.blocks.axis, self.blocks.ways, self.blocks.block
        level = StreamLevel(ParallelType.stream, count, block, step % count, along)
        return self.build.moved(tensor, layout_of(tensor).with_axis(tensor.ndim + axis, (level,)))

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
        self.build.fusion.append(op, inputs, outputs, self.attrs, self.build.source)
