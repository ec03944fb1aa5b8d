"""Puts a stream's Exprs into loops in which communication can overlap compute.

A loop ends at a collective, so a step's collective travels while the later steps compute. What
only goes on with its result, up to the next library call, follows two steps behind. An all-gather
instead runs one step ahead of its readers, as chunks that were all sent at once would all be late.

    sum           mm0  post0  mm1  post1  mm2  post2  add0  mm3  post3  add1  add2  add3
    gather        post0  post1  mm0  post2  mm1  mm2
    ring sum      mm1  hop  mm2  add  hop  mm0  add     a hop passes on the sum so far
    ring gather   hop1  mm0  hop2  mm1  mm2             a hop passes on the block that came last
"""

from collections.abc import Sequence

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.loops import Loop, Scope
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.multidevice.scheduling.looping import Looper
from shardfuse.multidevice.scheduling.streams import Stream, new_index


def loop_over_chunks(fusion: Fusion, stream: Stream) -> Fusion:
    """Takes and returns a decomposed Fusion. The new loops lie inside those that it has."""
    return _Chunker(fusion, stream).run() if stream.strategies else fusion


class _Chunker:
    def __init__(self, original: Fusion, stream: Stream) -> None:
        self._original, self._strategies = original, stream.without_free_views()
        self._index = new_index(original)
        self._looper = Looper(original, self._strategies, self._index)
        self._body: list[Expr] = []
        self._lead = 0  # how many of those run a step ahead
        self._tail: int | None = None  # from where they follow behind
        # What the loop makes, in these chunks or else at its end.
        self._pending: dict[TensorView, Layout | None] = {}

    def run(self) -> Fusion:
        looper = self._looper
        scope: Scope = ()
        for expr in self._original.exprs():
            if expr.scope != scope or self._ends_loop(expr):
                self._finish_loop()
            looper.move_to(scope := expr.scope)
            if (strategy := self._strategies.get(expr)) is None:
                looper.keep(expr)
                continue
            self._body.append(expr)
            self._pending |= zip(results(expr), strategy[len(operands(expr)) :], strict=True)
            if not is_resharding(expr) or looper.is_ring_gather(expr):
                continue
            if self._may_lead(expr):
                self._lead = len(self._body)
            elif looper.is_ring_sum(expr):
                self._finish_loop()
            else:
                self._tail = len(self._body)
        self._finish_loop()
        return looper.finish()

    def _ends_loop(self, expr: Expr) -> bool:
        strategy = self._strategies.get(expr)
        read = zip(operands(expr), strategy or [None] * len(expr.inputs), strict=False)
        if any(x in self._pending and (not to or to != self._pending[x]) for x, to in read):
            return True
        if strategy is None:  # it would go before the loop, and hold its collective back
            return self._tail is not None and (_is_call(expr) or is_resharding(expr))
        if self._tail is not None and (_is_call(expr) or is_resharding(expr)):
            return True
        return bool(self._body) and self._looper.count(expr) != self._looper.count(self._body[0])

    def _may_lead(self, expr: Expr) -> bool:
        source, target = (layout_of(x) for x in involved(expr))
        is_gather = expr.op is ops.SET and source.mesh == target.mesh and target.contains(source)
        has_call = bool(self._lead) and any(map(_is_call, self._body[self._lead :]))
        return is_gather and not has_call and not any(map(self._looper.is_ring_gather, self._body))

    def _finish_loop(self) -> None:
        body, lead, tail, looper = self._body, self._lead, self._tail, self._looper
        self._body, self._lead, self._tail, self._pending = [], 0, None, {}
        if not body or not looper.is_ring_sum(body[-1]):
            return self._write(body[:lead], body[lead:tail], [], body[tail or len(body) :])
        self._write(body[:lead])
        body = body[lead:]
        # A gather starts at a rank's own step, and a sum ends there.
        calls = [place for place, expr in enumerate(body) if _is_call(expr)]
        if calls[1:] and any(map(looper.is_ring_gather, body)):
            self._write(body[: calls[-1]])
            body = body[calls[-1] :]
        steps = list(range(looper.count(body[-1])))
        steps = steps if any(map(looper.is_ring_gather, body)) else [*steps[1:], 0]
        looper.write(Loop.over(self._index, steps), [body])

    def _write(self, *parts: Sequence[Expr]) -> None:
        """Each is one step behind the one before it."""
        if tasks := list(filter(None, parts)):
            lags = [lag for lag, part in enumerate(parts) if part]
            steps = range(self._looper.count(tasks[0][0]))
            order = sorted((step + lag, n, step) for n, lag in enumerate(lags) for step in steps)
            self._looper.write(Loop(self._index, tuple(turn[1:] for turn in order)), tasks)


def _is_call(expr: Expr) -> bool:
    return expr.op.kind is ops.OpKind.LIBRARY
