"""Copies a Fusion, with the Exprs that a stream passes through inside loops.

Its caller says which Exprs share a loop. A ring's hop, and a reduction over the steps, become
values that each step hands to the next:

    ring gather   block = carry(own);  ahead = hop(block);  mm(block);   next(block, ahead)
    ring sum      total = carry(0);    so_far = hop(total);  part = mm;  next(total, so_far + part)
    reduction     total = carry(0);    part = mm;                        next(total, total + part)

The last hop of a gather, and the first of a sum, stay on their rank and are skipped.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, maximum, minimum, symbol
from shardfuse.ir.graph.builder import Builder, identity
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, form_of, layout_of, set_layout
from shardfuse.ir.graph.loops import Loop, Scope, Task
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.graph.values import Expr, Val, outermost_runs
from shardfuse.ir.ops.attrs import AxisAttrs, ProductAttrs
from shardfuse.ir.transforms.rewrite import copy_values
from shardfuse.multidevice.decomposition.addends import with_addend
from shardfuse.multidevice.scheduling.streams import ChunkStrategy, at_step, open_level

Chunk = tuple[TensorView, Layout]


class Looper:
    """`terms` are sums over the steps whose parts go on one by one, and are added up later: by the
    caller, if they lead to an output that is `delivered`."""

    _loop: Loop  # the one being written

    def __init__(
        self,
        original: Fusion,
        strategies: Mapping[Expr, ChunkStrategy],
        index: str,
        terms: Collection[TensorView] = (),
        delivered: Collection[TensorView] = (),
    ) -> None:
        self._delivered = delivered
        self._original, self._strategies, self._terms = original, strategies, terms
        self._index, self._step = index, symbol(index)
        self._fusion, self._copies = copy_values(original)
        self._chunks: dict[Chunk, TensorView] = {}
        self._parts: dict[Val, TensorView] = {}  # of the terms
        # The tensors that are made in chunks, and have not been joined.
        self._in_chunks: dict[TensorView, Layout] = {}
        self._outer: Scope = ()
        # Of the task being written: cuts of whole tensors, carried values, and what they become.
        self._cuts: dict[Chunk, TensorView] = {}
        self._carried: dict[Expr, TensorView] = {}
        self._handed_on: dict[Expr, TensorView] = {}
        self._incoming: dict[Expr, TensorView] = {}

    def move_to(self, outer: Scope) -> None:
        """What follows lies in these loops. No chunk crosses the edge of one."""
        if outer != self._outer:
            for tensor in list(self._in_chunks):
                self._whole(tensor)
            self._outer, self._chunks = outer, {}

    def keep(self, expr: Expr) -> None:
        inputs, outputs = (list(map(self._whole, side)) for side in (expr.inputs, expr.outputs))
        self._fusion.append_like(expr, inputs, outputs)

    def finish(self) -> Fusion:
        self.move_to(())
        for output in self._original.outputs():
            self._whole(output)
        return self._fusion

    def is_ring_gather(self, expr: Expr) -> bool:
        return expr.op is ops.SET and self._strategies.get(expr, [True])[0] is None

    def is_ring_sum(self, expr: Expr) -> bool:
        return self._reduces_steps(expr) and is_resharding(expr)

    def count(self, expr: Expr) -> int:
        return open_level(self._chunking(expr))[1].ways

    def write(self, loop: Loop, tasks: Sequence[Sequence[Expr]]) -> None:
        """An Expr that already lies in another loop than the present ones keeps that inside."""
        self._loop, body = loop, [expr for task in tasks for expr in task]
        for expr in body:
            for tensor, chunks in self._reads(expr):
                if tensor in self._in_chunks and (tensor, chunks) not in self._chunks:
                    self._whole(tensor)
        starts = {expr: start for expr in body if (start := self._start(expr)) is not None}
        finals: dict[Expr, TensorView] = {}
        for number, exprs in enumerate(tasks):
            finals |= self._write_task((*self._outer, Task(loop, number)), exprs, starts)
        for expr, final in finals.items():
            if not self.is_ring_gather(expr):
                self._finish_total(expr, final)

    def _write_task(
        self, scope: Scope, exprs: Sequence[Expr], starts: Mapping[Expr, TensorView]
    ) -> dict[Expr, TensorView]:
        self._cuts, self._handed_on = {}, {}
        self._carried = {e: self._carry(e, starts[e], scope) for e in exprs if e in starts}
        for run in outermost_runs(exprs, len(self._outer)):
            inside = set(run)
            for expr in run:  # before an inner loop, whose first values these may be
                for tensor, chunks in self._reads(expr):
                    if chunks is not None and tensor.producer not in inside:
                        self._chunk(tensor, chunks, self._builder(expr, scope))
            for expr in run:
                self._write(expr, self._builder(expr, scope + expr.scope[len(self._outer) :]))
        # Last, so that their collectives travel while the rest of the task runs.
        for expr in (e for e in self._carried if e not in self._handed_on):
            self._add(expr, self._parts[expr.outputs[0]], self._builder(expr, scope))
        finals = {}
        for expr, carried in self._carried.items():
            value, build = self._handed_on[expr], self._builder(expr, scope)
            finals[expr] = build.hand_on(carried, value, {self._index: self._loop.steps[-1]})
        return finals

    def _reads(self, expr: Expr) -> list[tuple[TensorView, Layout | None]]:
        given = operands(expr)
        return list(zip(given, self._strategies.get(expr) or [None] * len(given), strict=False))

    def _reduces_steps(self, expr: Expr) -> bool:
        return self._strategies.get(expr, [True])[-1] is None

    def _chunking(self, expr: Expr) -> Layout:
        """That of the first of its tensors that is in chunks. A ring has only one."""
        return next(filter(None, self._strategies[expr]))

    def _start(self, expr: Expr) -> TensorView | None:
        """What it carries into the first step, if it carries anything."""
        result, build = results(expr)[0], self._builder(expr, self._outer)
        if self.is_ring_gather(expr):
            (source,) = tensors([self._whole(expr.inputs[0])])
            return build.moved(source, at_step(self._chunking(expr), 0))
        if self.is_ring_sum(expr):
            first = at_step(self._chunking(expr).with_axis(0), self._loop.steps[0])
            return _neutral(build, ops.SUM, operands(expr)[0].data_type, result, first)
        if result in self._delivered and self._reads_terms(expr):
            return None
        if result in self._terms or not (self._reduces_steps(expr) or self._reads_terms(expr)):
            return None
        if expr.op.accumulator is not None:
            return tensors([self._whole(expr.inputs[expr.op.accumulator])])[0]
        dtype = result.data_type.widened
        total = _neutral(build, expr.op.combiner, dtype, result, layout_of(result))
        for addend in tensors(map(self._whole, expr.inputs[expr.op.addend or len(expr.inputs) :])):
            axes = [*range(addend.ndim - 1), result.ndim - 1]  # a stack's, and the columns
            total = with_addend(build, total, addend, axes, build.moved)
        return total

    def _reads_terms(self, expr: Expr) -> bool:
        return expr.inputs[:1] != () and expr.inputs[0] in self._terms

    def _carry(self, expr: Expr, start: TensorView, scope: Scope) -> TensorView:
        build, step = self._builder(expr, scope), self._step
        if self.is_ring_gather(expr):
            return build.carry(start, at_step(self._chunking(expr), step))
        if not self.is_ring_sum(expr):
            return build.carry(start, layout_of(start))
        chunks = self._chunking(expr).with_axis(0)
        total = build.carry(start, at_step(chunks, _step_before(step, self._loop.steps)))
        self._incoming[expr] = build.moved(total, at_step(chunks, step))
        return total

    def _write(self, expr: Expr, build: Builder) -> None:
        if self.is_ring_gather(expr):
            (result,), chunks = results(expr), self._chunking(expr)
            ahead = at_step(chunks, minimum(self._step + 1, self.count(expr) - 1))
            self._note_chunk(result, chunks, block := self._carried[expr])
            self._handed_on[expr] = build.moved(block, ahead)
            return
        reads = iter(self._reads(expr))
        inputs = [
            self._chunk(*next(reads), build) if isinstance(x, TensorView) else self._copies[x]
            for x in expr.inputs
        ]
        if self.is_ring_sum(expr):
            (partial,), so_far = tensors(inputs), self._incoming.pop(expr)
            shape, layout = so_far.extents, layout_of(so_far)
            part = build.record(ops.OWN_PART, partial, shape=shape, layout=layout)
            self._handed_on[expr] = build.pointwise(ops.ADD, so_far, part)
        elif expr.outputs[0] in self._terms or self._reads_terms(expr):
            (result,) = results(expr)
            self._parts[result] = part = _like(build, result, layout_of(result))
            build.like(expr, inputs, [part])
            if result in self._delivered:
                build.define(self._copies[result], ops.DELIVER_STEP, part)
        elif self._reduces_steps(expr):
            self._accumulate(expr, inputs, build)
        elif expr in self._strategies:
            outputs, wanted = [], self._strategies[expr][-len(expr.outputs) :]
            for tensor, chunks in zip(results(expr), filter(None, wanted), strict=True):
                outputs.append(made := _like(build, tensor, at_step(chunks, self._step)))
                self._note_chunk(tensor, chunks, made)
            build.like(expr, inputs, outputs)
        else:  # of an inner loop, and the same for every step of this one
            build.like(expr, inputs, [self._copies[value] for value in expr.outputs])

    def _note_chunk(self, tensor: TensorView, chunks: Layout, made: TensorView) -> None:
        self._chunks[tensor, chunks] = made
        self._in_chunks[tensor] = chunks

    def _accumulate(self, expr: Expr, inputs: list[Val], build: Builder) -> None:
        """The stream cuts a reduced axis."""
        (result,), attrs = results(expr), expr.attrs
        made = _like(build, result, layout_of(result))
        if (slot := expr.op.accumulator) is not None:
            inputs[slot], self._handed_on[expr] = self._carried[expr], made
            return build.like(expr, inputs, [made])
        made.data_type = made.data_type.widened
        if isinstance(attrs, ProductAttrs):
            attrs = replace(attrs, widens=inputs[0].data_type.is_half)
        build.define(made, expr.op, *inputs[: expr.op.addend], attrs=attrs)
        self._add(expr, made, build)

    def _add(self, expr: Expr, part: TensorView, build: Builder) -> None:
        total = self._carried[expr]
        part = build.cast(part, total.data_type)
        self._handed_on[expr] = build.pointwise(ops.STEPS[expr.op.combiner], total, part)

    def _finish_total(self, expr: Expr, total: TensorView) -> None:
        (result,), build = results(expr), self._builder(expr, self._outer)
        (copy,) = tensors([self._copies[result]])
        if self.is_ring_sum(expr) and self._loop.steps[-1]:
            total = build.moved(total, at_step(self._chunking(expr).with_axis(0), 0))
        set_layout(copy, layout_of(result))  # its reduction axes no longer say anything
        build.define(copy, ops.SET, build.cast(total, result.data_type))

    def _chunk(self, tensor: TensorView, chunks: Layout | None, build: Builder) -> Val:
        if chunks is None:
            return self._parts.get(tensor) or self._copies[tensor]
        if (found := self._chunks.get(key := (tensor, chunks)) or self._cuts.get(key)) is None:
            (whole,) = tensors([self._copies[tensor]])
            found = self._cuts[key] = build.moved(whole, at_step(chunks, self._step))
        return found

    def _whole(self, value: Val) -> Val:
        copy = self._copies[value]
        if isinstance(value, TensorView) and (chunks := self._in_chunks.pop(value, None)):
            assert value.producer is not None and isinstance(copy, TensorView)
            axis, level = open_level(chunks)
            loop = Loop.over(self._index, range(level.ways))
            set_layout(copy, layout_of(value))
            build = self._builder(value.producer, (*self._outer, Task(loop)))
            build.define(copy, ops.JOIN_STEP, self._chunks[value, chunks], attrs=AxisAttrs(axis))
        return copy

    def _builder(self, expr: Expr, scope: Scope) -> Builder:
        return Builder(self._fusion, expr.source, scope)


def _step_before(step: Extent, steps: Sequence[int]) -> Extent:
    """For steps that go 0, 1, 2, ... or 1, 2, ..., 0. The first one's is itself."""
    if not steps[0]:
        return maximum(step - 1, 0)
    return maximum(step - 1, 1) + (1 - minimum(step, 1)) * (len(steps) - 2)


def _neutral(
    build: Builder, reduction: ops.Op, dtype: DataType, like: TensorView, layout: Layout
) -> TensorView:
    nothing = build.constant(identity(reduction, dtype), dtype)
    return build.record(ops.FULL, nothing, shape=like.extents, layout=layout)


def _like(build: Builder, tensor: TensorView, layout: Layout) -> TensorView:
    reductions = form_of(tensor).reductions
    return build.tensor(tensor.data_type, tensor.logical_shape, layout, reductions)
