"""What `explain` returns: all that a call will do on this rank, and why."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any

from shardfuse.codegen.cpu import schedule_cpu
from shardfuse.codegen.cuda.schedule import Gpu, schedule_cuda
from shardfuse.codegen.lowering.nest import Load, LoopNest, Store
from shardfuse.files import write_whole
from shardfuse.ir.extent import Sizes, evaluate, product
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, results
from shardfuse.ir.ops import OpKind
from shardfuse.multidevice.diagnostics.report import Entry, html_report
from shardfuse.multidevice.handoffs import Rehearsal
from shardfuse.multidevice.host.host_ir import Deliver, Fetch, HostProgram, Post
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


@dataclass(frozen=True)
class Plan:
    rank: int
    steps: tuple[Report, ...]
    _fusion: Fusion = field(repr=False, compare=False)
    _program: HostProgram = field(repr=False, compare=False)
    # By their places in `steps`, those of the host program. The others are a Courier's.
    _host_steps: dict[int, Launch | LibraryCall | Post] = field(repr=False, compare=False)
    _plan_backward: Callable[[], Plan] | None = field(default=None, repr=False, compare=False)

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
        return [step for step in self.steps if isinstance(step, BreakReport)]

    def _after(self, earlier: Sequence[Report]) -> Plan:
        own = {len(earlier) + place: step for place, step in self._host_steps.items()}
        return replace(self, steps=(*earlier, *self.steps), _host_steps=own)

    @property
    def cuda_source(self) -> str:
        return "\n".join(dict.fromkeys(kernel.cuda_source for kernel in self.kernels))

    def html(self, path: str | PathLike[str] | None = None) -> str:
        """Returns a report as one self-contained page, and writes it to `path` if one is given."""
        steps = [step._entry() for step in self.steps]
        page = html_report(self._heading(), steps, self._host_steps, self._fusion)
        if path is not None:
            write_whole(path, page)
        return page

    def _heading(self) -> str:
        moved = _bytes(sum(collective.nbytes for collective in self.collectives))
        return (
            f"Plan for rank {self.rank}: {len(self.kernels)} kernels, "
            f"{len(self.library_calls)} library calls, "
            f"{len(self.collectives)} collectives ({moved})"
        ) + f", {len(self.breaks)} graph breaks" * bool(self.breaks)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        rows = [step._entry() for step in self.steps]
        names = max((len(row.name) for row in rows), default=0)
        sizes = max((len(row.size) for row in rows), default=0)
        lines = (f"  {r.kind:<10}  {r.name:<{names}}  {r.size:>{sizes}}  {r.detail}" for r in rows)
        return "\n".join([self._heading(), *lines])


def describe(
    fusion: Fusion,
    program: HostProgram,
    rank: int,
    sizes: Sizes,
    gpu: Gpu,
    courier: Rehearsal | None = None,
) -> Plan:
    steps: list[Report] = courier.reports if courier else []
    host_steps: dict[int, Launch | LibraryCall | Post] = {}
    if courier:
        courier.begin(program.handoffs)
    for step in program.steps:
        if isinstance(step, Launch | LibraryCall | Post):
            host_steps[len(steps)] = step
        if isinstance(step, Launch):
            steps.append(_describe_kernel(step.kernel, sizes, gpu))
        elif isinstance(step, LibraryCall):
            steps.append(LibraryCallReport(step.name, step.expr.source))
        elif isinstance(step, Post):
            steps.append(_describe_collective(step, sizes))
        elif courier and isinstance(step, Fetch):
            courier.fetch(step.tag)
        elif courier and isinstance(step, Deliver):
            courier.deliver(step.tag, None)
    if courier:
        courier.end()
    return Plan(rank, tuple(steps), fusion, program, host_steps)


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


def _describe_collective(post: Post, sizes: Sizes) -> CollectiveReport:
    communication, shapes = post.communication, post.local_shapes(sizes)
    return CollectiveReport(
        str(communication.kind),
        communication.mesh_axes,
        max(math.prod(shape) for shape in shapes if shape is not None)
        * results(communication.expr)[0].data_type.itemsize,
        communication.cause,
        communication.is_routed or _is_staged(post, sizes),
        post.is_overlapped,
    )


def _is_staged(post: Post, sizes: Sizes) -> bool:
    source, transfer = post.source, post.communication.transfer(sizes)
    if source is not None and not source.placement.is_row_major(source.tensor.extents):
        return True
    sides = zip((transfer.sent, transfer.received), post.local_shapes(sizes), strict=True)
    return not all(is_direct(pieces, shape) for pieces, shape in sides if shape is not None)


def _bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
