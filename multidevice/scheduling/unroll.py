"""Writes out each step of a stream, in an order in which communication can overlap compute.

The steps of one loop, which ends at a collective, all come before those of the next. So a
step's collective travels while the later steps compute. An all-gather instead runs one step ahead
of its readers, as chunks that were all sent at once would all arrive late.

    sum           mm0  post0  mm1  post1  mm2  post2
    gather        post0  post1  mm0  post2  mm1  mm2
    ring sum      mm1  hop  mm2  add  hop  mm0  add     a hop passes on the sum so far
    ring gather   hop1  mm0  hop2  mm1  mm2             a hop passes on the block that came last
"""

from collections.abc import Sequence
from dataclasses import replace

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout, tilings_of
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results, tensors
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.attrs import AxisAttrs, ProductAttrs
from shardfuse.ir.transforms.rewrite import copy_values
from shardfuse.multidevice.scheduling.streams import ChunkStrategy, Stream, at_step, open_level


def unroll(fusion: Fusion, stream: Stream) -> Fusion:
    """Takes and returns a decomposed Fusion."""
    return _Unroller(fusion, stream.strategies).run() if stream.strategies else fusion


class _Unroller:
    def __init__(self, original: Fusion, strategies: dict[Expr, ChunkStrategy]) -> None:
        self._original = original
        self._strategies = strategies
        self._fusion, self._copies = copy_values(original)
        self._chunks: dict[tuple[TensorView, Layout], TensorView] = {}
        # The tensors that are made in chunks, and have not been joined.
        self._in_chunks: dict[TensorView, Layout] = {}
        self._totals: dict[Expr, TensorView] = {}
        self._loop_body: list[Expr] = []
        self._lead = 0  # how many of those run a step ahead
        # What the loop makes, in these chunks or else at its end.
        self._pending: dict[TensorView, Layout | None] = {}

    def run(self) -> Fusion:
        for expr in self._original.exprs():
            strategy = None if self._is_free_whole(expr) else self._strategies.get(expr)
            read = zip(operands(expr), strategy or [None] * len(expr.inputs), strict=False)
            if any(x in self._pending and (not to or to != self._pending[x]) for x, to in read):
                self._finish_loop()
            if strategy is None:
                inputs, outputs = map(self._whole, expr.inputs), map(self._whole, expr.outputs)
                self._fusion.append_like(expr, list(inputs), list(outputs))
                continue
            self._loop_body.append(expr)
            self._pending |= zip(results(expr), strategy[len(operands(expr)) :], strict=True)
            if not is_resharding(expr) or self._is_ring_gather(expr):
                continue
            if self._may_lead(expr):
                self._lead = len(self._loop_body)
            else:
                self._finish_loop()
        self._finish_loop()
        for output in self._original.outputs():
            self._whole(output)
        return self._fusion

    def _is_free_whole(self, expr: Expr) -> bool:
        """A view of a whole tensor stays whole, and its readers cut what they need."""
        if expr.op.kind is not ops.OpKind.VIEW or is_resharding(expr):
            return False
        (source,) = operands(expr)
        return source not in self._in_chunks and self._pending.get(source) is None

    def _may_lead(self, expr: Expr) -> bool:
        source, target = (layout_of(x) for x in involved(expr))
        is_gather = expr.op is ops.SET and source.mesh == target.mesh and target.contains(source)
        since = self._loop_body[self._lead :] if self._lead else []
        has_call = any(earlier.op.kind is ops.OpKind.LIBRARY for earlier in since)
        has_ring = any(map(self._is_ring_gather, self._loop_body))
        return is_gather and not has_ring and not has_call

    def _is_ring_gather(self, expr: Expr) -> bool:
        return expr.op is ops.SET and self._strategies[expr][0] is None

    def _is_ring_sum(self, expr: Expr) -> bool:
        return self._strategies[expr][-1] is None and is_resharding(expr)

    def _finish_loop(self) -> None:
        loop_body, lead = self._loop_body, self._lead
        self._loop_body, self._lead, self._pending = [], 0, {}
        if loop_body and self._is_ring_sum(loop_body[-1]):  # its steps come in another order
            self._write(loop_body[:lead])
            loop_body, lead = loop_body[lead:], 0
        calls = [n for n, expr in enumerate(loop_body) if expr.op.kind is ops.OpKind.LIBRARY]
        # A gather starts at a rank's own step, and a sum ends there.
        has_gather = any(map(self._is_ring_gather, loop_body))
        if calls[1:] and has_gather and self._is_ring_sum(loop_body[-1]):
            self._write(loop_body[: calls[-1]])
            loop_body = loop_body[calls[-1] :]
        self._write(loop_body, lead)

    def _write(self, loop_body: Sequence[Expr], lead: int = 0) -> None:
        counts = {expr: self._count(expr) for expr in loop_body}
        steps = list(range(max(counts.values(), default=0)))
        if loop_body and self._is_ring_sum(loop_body[-1]):
            steps = steps if any(map(self._is_ring_gather, loop_body)) else [*steps[1:], 0]
        for later in [-1, *steps]:
            for place, expr in enumerate(loop_body):
                if 0 <= (step := later + (place < lead)) < counts[expr]:
                    self._write_step(expr, step)
        for expr in loop_body:
            made = zip(results(expr), self._strategies[expr][len(operands(expr)) :], strict=True)
            self._in_chunks |= {tensor: chunks for tensor, chunks in made if chunks is not None}
            if expr in self._totals:
                self._finish_total(expr)

    def _chunking(self, expr: Expr) -> Layout:
        """That of the first of its tensors that is in chunks. A ring has only one."""
        return next(filter(None, self._strategies[expr]))

    def _count(self, expr: Expr) -> int:
        """Rings round different mesh axes may share a loop."""
        return open_level(self._chunking(expr))[1].ways

    def _write_step(self, expr: Expr, step: int) -> None:
        strategy, build = self._strategies[expr], self._builder(expr)
        if self._is_ring_gather(expr):
            return self._gather_step(expr, step)
        slots = iter(strategy)
        inputs = [
            self._chunk(value, at_step(chunks, step), build)
            if isinstance(value, TensorView) and (chunks := next(slots))
            else self._whole(value)
            for value in expr.inputs
        ]
        if self._is_ring_sum(expr):
            return self._sum_step(expr, step, tensors(inputs)[0])
        if strategy[-1] is None:
            return self._accumulate(expr, inputs)
        outputs = []
        for tensor, chunks in zip(results(expr), slots, strict=True):
            assert chunks is not None
            outputs.append(made := _like(build, tensor, layout := at_step(chunks, step)))
            self._chunks[tensor, layout] = made
        self._fusion.append_like(expr, inputs, outputs)

    def _gather_step(self, expr: Expr, step: int) -> None:
        """Sends for the next block, which travels while this one is used."""
        (result,), chunks, build = results(expr), self._chunking(expr), self._builder(expr)
        here, ahead = at_step(chunks, step), at_step(chunks, step + 1)
        if step == 0:
            (source,) = tensors([self._whole(expr.inputs[0])])
            self._chunks[result, here] = build.moved(source, here)
        if step + 1 < self._count(expr):
            self._chunks[result, ahead] = build.moved(self._chunks[result, here], ahead)

    def _sum_step(self, expr: Expr, step: int, partial: TensorView) -> None:
        chunks, build = self._chunking(expr).with_axis(0), self._builder(expr)
        here = at_step(chunks, step)
        total = build.record(ops.OWN_PART, partial, shape=partial.extents[1:], layout=here)
        if step == 0:
            self._chunks[results(expr)[0], chunks] = total
            return
        if expr in self._totals:
            total = build.pointwise(ops.ADD, self._totals[expr], total)
        self._totals[expr] = build.moved(total, at_step(chunks, (step + 1) % self._count(expr)))

    def _accumulate(self, expr: Expr, inputs: list[Val]) -> None:
        """The stream cuts a reduced axis."""
        (result,), build, total = results(expr), self._builder(expr), self._totals.get(expr)
        made, attrs = _like(build, result, layout_of(result)), expr.attrs
        if (slot := expr.op.accumulator) is not None:
            inputs[slot], total = total or inputs[slot], None
        else:
            made.data_type = made.data_type.widened
        if isinstance(attrs, ProductAttrs):
            attrs = replace(attrs, widens=inputs[0].data_type.is_half)
            inputs = inputs if total is None else inputs[: expr.op.addend]
        self._fusion.append(expr.op, inputs, [made], attrs, expr.source)
        if total is not None:
            made = build.pointwise(ops.STEPS[expr.op.combiner], total, made)
        self._totals[expr] = made

    def _finish_total(self, expr: Expr) -> None:
        (result,), build, total = results(expr), self._builder(expr), self._totals.pop(expr)
        (copy,) = tensors([self._copies[result]])
        if self._is_ring_sum(expr):
            own_part = self._chunks[result, self._chunking(expr).with_axis(0)]
            total = build.pointwise(ops.ADD, total, own_part)
        set_layout(copy, layout_of(result))  # its reduction axes no longer say anything
        build.define(copy, ops.SET, build.cast(total, result.data_type))

    def _chunk(self, tensor: TensorView, layout: Layout, build: Builder) -> TensorView:
        if (tensor, layout) in self._chunks:
            return self._chunks[tensor, layout]
        return build.moved(tensors([self._whole(tensor)])[0], layout)

    def _whole(self, value: Val) -> Val:
        copy = self._copies[value]
        if isinstance(value, TensorView) and (chunks := self._in_chunks.pop(value, None)):
            assert value.producer is not None and isinstance(copy, TensorView)
            axis, level = open_level(chunks)
            pieces = [self._chunks[value, at_step(chunks, step)] for step in range(level.ways)]
            set_layout(copy, layout_of(value))
            build = self._builder(value.producer)
            build.define(copy, ops.JOIN_CHUNKS, *pieces, attrs=AxisAttrs(axis))
        return copy

    def _builder(self, expr: Expr) -> Builder:
        return Builder(self._fusion, expr.source)


def _like(build: Builder, tensor: TensorView, layout: Layout) -> TensorView:
    reductions = tilings_of(tensor, tensor.reduction_axes)
    return build.tensor(tensor.data_type, tensor.logical_shape, layout, reductions)
