"""What `explain` returns: all that a call will do on this rank, and why."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any

from shardfuse.codegen.cpu import schedule_cpu
from shardfuse.codegen.cuda.schedule import Gpu, schedule_cuda
from shardfuse.codegen.lowering.nest import Load, LoopNest, Store
from shardfuse.files import write_whole
from shardfuse.ir.extent import Sizes, evaluate, evaluate_all, product
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.loops import indices_of
from shardfuse.ir.graph.tensor_view import TensorView, results
from shardfuse.ir.ops import OpKind
from shardfuse.multidevice.diagnostics.report import Entry, html_report
from shardfuse.multidevice.handoffs import Rehearsal
from shardfuse.multidevice.host.host_ir import (
    Deliver,
    Fetch,
    For,
    HostProgram,
    Post,
    Step,
    unrolled,
    walk,
)
from shardfuse.multidevice.host.staging import is_direct
from shardfuse.runtime.kernels.kernel import Kernel
from shardfuse.runtime.scheduling.steps import Launch, LibraryCall


@dataclass(frozen=True)
class CollectiveReport:
    kind: str
    mesh_axes: tuple[str, ...]
    nbytes: int
    cause: str
    # Whether torch copies the data into or out of the order that the collective needs.
    is_staged: bool
    # Whether this rank computes while it is in flight.
    is_overlapped: bool = False

    def _entry(self) -> Entry:
        over = f" over {', '.join(self.mesh_axes)}" if self.mesh_axes else ""
        staged = " (staged by torch copies)" if self.is_staged else ""
        overlapped = " (overlapped)" if self.is_overlapped else ""
        detail = self.cause + staged + overlapped
        return Entry("collective", self.kind + over, _bytes(self.nbytes), detail)


@dataclass(frozen=True)
class KernelReport:
    scheduler: str
    bytes_moved: int
    ops: tuple[str, ...]
    cpu_source: str = field(repr=False)
    cuda_source: str = field(repr=False)

    def _entry(self) -> Entry:
        detail, sources = " ".join(dict.fromkeys(self.ops)), (self.cuda_source, self.cpu_source)
        return Entry("kernel", self.scheduler, _bytes(self.bytes_moved), detail, sources)


@dataclass(frozen=True)
class LibraryCallReport:
    op: str
    source: str

    def _entry(self) -> Entry:
        return Entry("library", self.op, "", f"at {self.source}")


@dataclass(frozen=True)
class BreakReport:
    """The host waits here, and reads a tensor. `assumed` is what the later steps take it to be."""

    source: str
    assumed: tuple[Any, ...]

    def _entry(self) -> Entry:
        assumed = f"; what follows is for {', '.join(map(str, self.assumed))}" * bool(self.assumed)
        return Entry("break", "reads a tensor", "", f"at {self.source}{assumed}")


Report = CollectiveReport | KernelReport | LibraryCallReport | BreakReport
Work = Launch | LibraryCall | Post


@dataclass(frozen=True, eq=False)
class _LoopReport:
    """A loop can have far more items than its body, so they are only described on demand."""

    loop: For
    reporter: _Reporter
    # What the Courier does, by the id of a handoff and the step.
    errands: Mapping[tuple[int, int], Sequence[Report]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Report]:
        for step, at in unrolled([self.loop]):
            if not isinstance(step, Work):
                yield from self.errands.get((id(step), at[self.loop.loop.index]), ())
            elif not (isinstance(step, Post) and step.communication.is_idle(at)):
                yield self.reporter.report(step, at)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LoopReport) and list(self) == list(other)

    def __hash__(self) -> int:
        return len(self.loop.order)

    def totals(self) -> Counter[str]:
        totals = _totals(itertools.chain.from_iterable(self.errands.values()))
        for scope, step in walk([self.loop]):
            indices = itertools.product(*(task.loop.steps for task in scope))
            if isinstance(step, Post):
                for at in (dict(zip(indices_of(scope), x, strict=True)) for x in indices):
                    if not step.communication.is_idle(at):
                        totals.update(collective=1, bytes=self.reporter.nbytes(step, at))
            elif isinstance(step, Work):
                kind = "kernel" if isinstance(step, Launch) else "library"
                totals[kind] += math.prod(len(task.loop.steps) for task in scope)
        return totals

    def rows(self) -> Iterator[tuple[Entry, Work | None]]:
        """The body, with the sizes of the first step."""
        yield Entry("loop", "", "", self.loop.heading), None
        for number, steps in self.loop.tasks.items():
            if is_named := len(self.loop.tasks) > 1:
                yield Entry("task", self.loop.letters[number], "", "", depth=1), None
            for step in steps:
                errands = self.errands.get((id(step), self.loop.loop.steps[0]), ())
                rows: Iterable[tuple[Entry, Work | None]] = [(x._entry(), None) for x in errands]
                if isinstance(step, For):
                    rows = _LoopReport(step, self.reporter).rows()
                elif isinstance(step, Work):
                    rows = [(self.reporter.report(step, {})._entry(), step)]
                yield from ((replace(x, depth=x.depth + 1 + is_named), work) for x, work in rows)


def _totals(parts: Iterable[Report | _LoopReport]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for part in parts:
        totals.update(part.totals() if isinstance(part, _LoopReport) else [part._entry().kind])
        totals["bytes"] += part.nbytes if isinstance(part, CollectiveReport) else 0
    return totals


@dataclass(frozen=True)
class Plan:
    rank: int
    _outline: tuple[Report | _LoopReport, ...] = field(repr=False)
    _fusion: Fusion = field(repr=False, compare=False)
    _program: HostProgram = field(repr=False, compare=False)
    _sizes: Sizes = field(repr=False, compare=False)
    # By their places in the outline, those of the host program. The others are a Courier's.
    _host_steps: dict[int, Work] = field(repr=False, compare=False)
    _plan_backward: Callable[[], Plan] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def steps(self) -> tuple[Report, ...]:
        """Every item, in the order that it runs. Those of a loop come once for each step."""
        parts = (x if isinstance(x, _LoopReport) else [x] for x in self._outline)
        return tuple(itertools.chain.from_iterable(parts))

    @cached_property
    def backward(self) -> Plan | None:
        """None if the call has no backward. It is planned when it is first asked for."""
        return self._plan_backward() if self._plan_backward else None

    @property
    def collectives(self) -> list[CollectiveReport]:
        return [step for step in self.steps if isinstance(step, CollectiveReport)]

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self.steps if isinstance(step, KernelReport)]

    @property
    def library_calls(self) -> list[LibraryCallReport]:
        return [step for step in self.steps if isinstance(step, LibraryCallReport)]

    @property
    def breaks(self) -> list[BreakReport]:
        return [step for step in self._outline if isinstance(step, BreakReport)]

    def _after(self, earlier: Sequence[Report]) -> Plan:
        own = {len(earlier) + place: step for place, step in self._host_steps.items()}
        return replace(self, _outline=(*earlier, *self._outline), _host_steps=own)

    @property
    def cuda_source(self) -> str:
        return "\n".join(dict.fromkeys(kernel.cuda_source for kernel in self.kernels))

    def html(self, path: str | PathLike[str] | None = None) -> str:
        """Returns a report as one self-contained page, and writes it to `path` if one is given."""
        rows = list(self._rows())
        host_steps = {place: step for place, (_, step) in enumerate(rows) if step is not None}
        page = html_report(self._heading(), [row for row, _ in rows], host_steps, self._fusion)
        if path is not None:
            write_whole(path, page)
        return page

    def _rows(self) -> Iterator[tuple[Entry, Work | None]]:
        for place, part in enumerate(self._outline):
            if isinstance(part, _LoopReport):
                yield from part.rows()
            else:
                yield part._entry(), self._host_steps.get(place)

    def _heading(self) -> str:
        totals = _totals(self._outline)
        return (
            f"Plan for rank {self.rank}: {totals['kernel']} kernels, "
            f"{totals['library']} library calls, "
            f"{totals['collective']} collectives ({_bytes(totals['bytes'])})"
        ) + f", {len(self.breaks)} graph breaks" * bool(self.breaks)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        rows = [row for row, _ in self._rows()]
        kinds = max([10, *(len(row.indented_kind) for row in rows)])
        names = max((len(row.name) for row in rows), default=0)
        sizes = max((len(row.size) for row in rows), default=0)
        lines = (
            f"  {r.indented_kind:<{kinds}}  {r.name:<{names}}  {r.size:>{sizes}}  {r.detail}"
            for r in rows
        )
        return "\n".join([self._heading(), *map(str.rstrip, lines)])


class _Reporter:
    """`at` has loops' indices. One that it lacks is shown by name, at its first step's sizes."""

    def __init__(self, sizes: Sizes, gpu: Gpu) -> None:
        self._sizes, self._gpu = sizes, gpu
        self._kernels: dict[Hashable, KernelReport] = {}
        self._staged: dict[Hashable, bool] = {}

    def report(self, step: Work, at: Sizes) -> Report:
        sizes = {**self._sizes, **at}
        if isinstance(step, LibraryCall):
            return LibraryCallReport(step.name, step.expr.source)
        if isinstance(step, Launch):
            nest = step.kernel.nest
            shapes = (x.buffer.extents for x in nest.pointers)
            extents = (*(loop.size for loop in (*nest.rows, *nest.reduced)), *map(product, shapes))
            if (key := (step.kernel, evaluate_all(extents, sizes))) not in self._kernels:
                self._kernels[key] = _describe_kernel(step.kernel, sizes, self._gpu)
            return self._kernels[key]
        communication = step.communication
        return CollectiveReport(
            str(communication.kind),
            communication.mesh_axes,
            self.nbytes(step, at),
            communication.cause_at(at),
            communication.is_routed or self._is_staged(step, sizes),
            step.is_overlapped,
        )

    def _is_staged(self, post: Post, sizes: Sizes) -> bool:
        source, own, shapes = post.source, post.communication, post.local_shapes(sizes)
        if source is not None and not source.placement.is_row_major(source.tensor.extents):
            return True
        steps = evaluate_all((x.step for x in (*own.source.streams, *own.target.streams)), sizes)
        key = own.kind, own.source, own.target, results(own.expr)[0].extents, steps
        if key not in self._staged:
            transfer = own.transfer(sizes)
            sides = zip((transfer.sent, transfer.received), shapes, strict=True)
            self._staged[key] = not all(is_direct(*side) for side in sides if side[1] is not None)
        return self._staged[key]

    def nbytes(self, post: Post, at: Sizes) -> int:
        shapes = post.local_shapes({**self._sizes, **at})
        count = max(math.prod(shape) for shape in shapes if shape is not None)
        return count * results(post.communication.expr)[0].data_type.itemsize


def describe(
    fusion: Fusion,
    program: HostProgram,
    rank: int,
    sizes: Sizes,
    gpu: Gpu,
    courier: Rehearsal | None = None,
) -> Plan:
    steps: list[Report | _LoopReport] = []
    host_steps: dict[int, Work] = {}
    reporter = _Reporter(sizes, gpu)

    def errands(step: Step) -> list[Report]:
        if courier and isinstance(step, Fetch):
            courier.fetch(step.tag)
        elif courier and isinstance(step, Deliver):
            courier.deliver(step.tag, None)
        return courier.take_reports() if courier else []

    if courier:
        courier.begin(program.handoffs)
    for step in program.steps:
        if isinstance(step, Work):
            host_steps[len(steps)] = step
            steps.append(reporter.report(step, {}))
        elif isinstance(step, For):
            running = unrolled([step] if courier else [])
            made = (((id(x), at[step.loop.index]), errands(x)) for x, at in running)
            steps.append(_LoopReport(step, reporter, {key: own for key, own in made if own}))
        else:
            steps += errands(step)
    if courier:
        courier.end()
        steps += courier.take_reports()
    return Plan(rank, tuple(steps), fusion, program, sizes, host_steps)


def bytes_touched(nest: LoopNest, accesses: Sequence[Load | Store], sizes: Sizes) -> int:
    touched: Counter[TensorView] = Counter()
    for access in accesses:
        varies = nest.variables[access.position]
        loops = (loop for loop in (*nest.rows, *nest.reduced) if loop.variable in varies)
        touched[access.pointer.buffer] += evaluate(product(loop.size for loop in loops), sizes)
    return sum(
        min(count, evaluate(product(buffer.extents), sizes)) * buffer.data_type.itemsize
        for buffer, count in touched.items()
    )


def _describe_kernel(kernel: Kernel, sizes: Sizes, gpu: Gpu) -> KernelReport:
    nest = kernel.nest
    computing = [expr for expr in kernel.exprs if expr.op.kind is not OpKind.VIEW]
    return KernelReport(
        nest.scheduler,
        bytes_touched(nest, [*nest.loads, *nest.stores], sizes),
        tuple(expr.op.name for expr in computing or kernel.exprs),
        kernel.cpu_source(schedule_cpu(nest, sizes).variant).text,
        kernel.cuda_source(schedule_cuda(nest, sizes, gpu).variant).text,
    )


def _bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
