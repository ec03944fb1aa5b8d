"""Orders an unrolled stream's steps as microbatches: one forward, then one backward.

A stage is a mesh, and a task is what it can do for one microbatch between two transfers. In each
round every stage runs one task, the earliest in the program that is ready. A stage takes up a new
microbatch only while fewer are unfinished on it than there are stages from it to the last.

    stage 0   F0 F1 F2       B0 F3 B1    B2    B3
    stage 1      F0 F1    B0 F2 B1 F3 B2    B3
    stage 2         F0 B0 F1 B1 F2 B2 F3 B3

Only dependencies tell a forward from a backward, so any program gets a valid order.
"""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.tensor_view import involved, operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.transforms.rewrite import Site, rewrite
from shardfuse.multidevice.scheduling.order import append_with_producers
from shardfuse.segmenter.regions import is_recomputed


class _Task(NamedTuple):
    transfers: int  # on the way to it
    microbatch: int


@dataclass
class _Stage:
    limit: int = 1
    ready: dict[_Task, list[tuple[int, Expr]]] = field(default_factory=dict)
    left: Counter[int] = field(default_factory=Counter)  # Exprs, by microbatch
    live: set[int] = field(default_factory=set)

    def next_task(self) -> _Task | None:
        has_room = len(self.live) < self.limit
        return min((t for t in self.ready if has_room or t.microbatch in self.live), default=None)


def order_microbatches(fusion: Fusion, on_one_mesh_too: bool) -> Fusion:
    scheduler = _Scheduler(fusion)
    is_wanted = len(scheduler.stages) > (0 if on_one_mesh_too else 1)
    return rewrite(fusion, Site.keep, order=scheduler.order()) if is_wanted else fusion


def _is_transfer(expr: Expr) -> bool:
    return len({x.mesh for x in involved(expr)}) > 1 and is_resharding(expr)


def _microbatch_of(expr: Expr) -> int | None:
    levels = (level for x in involved(expr) for level in layout_of(x).streams)
    return max((level.step for level in levels if level.ring is None), default=None)


class _Scheduler:
    """What comes before a microbatch's first library call or transfer is in no task. It is cheap,
    and runs when it is needed, so counting all targets for a mean starts no microbatch."""

    def __init__(self, fusion: Fusion) -> None:
        self._exprs = fusion.exprs()
        self.stages: dict[DeviceMesh | None, _Stage] = defaultdict(_Stage)
        self._tasks: dict[Expr, tuple[_Stage, _Task]] = {}
        self._waiting: Counter[Expr] = Counter()
        self._ordered: dict[Expr, None] = {}
        self._transfers = set(filter(_is_transfer, self._exprs))
        for expr in self._exprs:
            # What a checkpoint makes again also runs when it is needed, and not in the forward.
            if not expr.is_scalar and expr.op.updates is None and not is_recomputed(expr):
                self._add(expr)
        # A mesh that only collects results is no stage.
        working = [stage for stage in self.stages.values() if len(stage.left) > 1]
        for place, stage in enumerate(working):
            stage.limit = len(working) - place

    def _add(self, expr: Expr) -> None:
        earlier = [e for e in dict.fromkeys(x.producer for x in expr.inputs) if e in self._tasks]
        before = [(self._tasks[e][1], e in self._transfers) for e in earlier if e is not None]
        own, is_transfer = _microbatch_of(expr), expr in self._transfers
        if not before and (own is None or not (is_transfer or expr.op.kind is ops.OpKind.LIBRARY)):
            return
        task = _Task(
            max((task.transfers + crosses for task, crosses in before), default=0),
            max(task.microbatch for task, _ in before) if own is None else own,
        )
        stage = self.stages[(operands if is_transfer else results)(expr)[0].mesh]
        stage.left[task.microbatch] += 1
        self._tasks[expr], self._waiting[expr] = (stage, task), len(earlier)
        if not earlier:
            self._make_ready(expr)

    def order(self) -> list[Expr]:
        while waiting := [stage for stage in self.stages.values() if stage.ready]:
            tasks = [(stage, task) for stage in waiting if (task := stage.next_task()) is not None]
            # Where one microbatch needs another, as in a batch norm, the limit has to give.
            for stage, task in tasks or [(waiting[0], min(waiting[0].ready))]:
                self._run(stage, task)
        for expr in self._exprs:
            append_with_producers(self._ordered, [expr])
        return list(self._ordered)

    def _run(self, stage: _Stage, task: _Task) -> None:
        ready = stage.ready[task]
        stage.live.add(task.microbatch)
        while ready:
            _, expr = heapq.heappop(ready)
            append_with_producers(self._ordered, [expr])
            stage.left[task.microbatch] -= 1
            for use in dict.fromkeys(use for value in expr.outputs for use in value.consumers):
                if use in self._tasks:
                    self._waiting[use] -= 1
                    if not self._waiting[use]:
                        self._make_ready(use)
        del stage.ready[task]
        if not stage.left[task.microbatch]:
            stage.live.remove(task.microbatch)

    def _make_ready(self, expr: Expr) -> None:
        stage, task = self._tasks[expr]
        heapq.heappush(stage.ready.setdefault(task, []), (expr.number, expr))
