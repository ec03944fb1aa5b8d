"""What a plan says of each step: its kind, its bytes, its shapes and where it comes from."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shardfuse.codegen.cpu import schedule_cpu
from shardfuse.codegen.cuda.schedule import Gpu, schedule_cuda
from shardfuse.codegen.lowering.nest import Load, LoopNest, Store
from shardfuse.ir.extent import Sizes, evaluate, evaluate_all, product
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, results
from shardfuse.ir.ops import OpKind
from shardfuse.multidevice.host.host_ir import HostProgram, Post
from shardfuse.multidevice.host.staging import is_direct
from shardfuse.runtime.kernels.kernel import Kernel
from shardfuse.runtime.scheduling.steps import Launch, LibraryCall
from shardfuse.stack import module_of

Shapes = tuple[tuple[int, ...], ...]
_MOST_SHAPES = 3
# An installed library's file is known by its name.
_LIBRARY_FOLDER = re.compile(r"\S*/(?:site|dist)-packages/\S*/")


@dataclass(frozen=True)
class Entry:
    """A row: a kernel, a library call, a collective, a break, or the head of a loop or a task."""

    kind: str
    name: str
    size: str
    detail: str
    sources: tuple[str, str] | None = None  # CUDA and C++
    depth: int = 0  # inside loops and their tasks
    module: str = ""
    shapes: str = ""

    @property
    def indented_kind(self) -> str:
        return "  " * self.depth + self.kind


@dataclass(frozen=True, kw_only=True)
class _StepReport:
    # The submodule whose op it is, and this rank's shapes of what it reads, or a kernel writes.
    module: str = field(default="", compare=False)
    shapes: Shapes = field(default=(), compare=False)

    def _row(self, kind: str, name: str, size: str, detail: str) -> Entry:
        shown = ["x".join(map(str, shape)) or "scalar" for shape in self.shapes[:_MOST_SHAPES]]
        shapes = ", ".join(shown + ["..."] * (len(self.shapes) > _MOST_SHAPES))
        return Entry(kind, name, size, brief(detail), module=self.module, shapes=shapes)


@dataclass(frozen=True)
class CollectiveReport(_StepReport):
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
        return self._row("collective", self.kind + over, in_units(self.nbytes), detail)


@dataclass(frozen=True)
class KernelReport(_StepReport):
    scheduler: str
    bytes_moved: int
    ops: tuple[str, ...]
    cpu_source: str = field(repr=False)
    cuda_source: str = field(repr=False)

    def _entry(self) -> Entry:
        detail, sources = " ".join(dict.fromkeys(self.ops)), (self.cuda_source, self.cpu_source)
        return replace(
            self._row("kernel", self.scheduler, in_units(self.bytes_moved), detail), sources=sources
        )


@dataclass(frozen=True)
class LibraryCallReport(_StepReport):
    op: str
    source: str

    def _entry(self) -> Entry:
        return self._row("library", self.op, "", f"at {self.source}")


@dataclass(frozen=True)
class BreakReport:
    """The host waits here, and reads a tensor. `assumed` is what the later steps take it to be."""

    source: str
    assumed: tuple[Any, ...]

    def _entry(self) -> Entry:
        assumed = f"; what follows is for {', '.join(map(str, self.assumed))}" * bool(self.assumed)
        return Entry("break", "reads a tensor", "", brief(f"at {self.source}{assumed}"))


Report = CollectiveReport | KernelReport | LibraryCallReport | BreakReport
Work = Launch | LibraryCall | Post


class Reporter:
    """`at` has loops' indices. One that it lacks is shown by name, at its first step's sizes."""

    def __init__(self, fusion: Fusion, program: HostProgram, sizes: Sizes, gpu: Gpu) -> None:
        self._sources = program.sources
        self._fusion, self._sizes, self._gpu = fusion, sizes, gpu
        self._kernels: dict[Hashable, KernelReport] = {}
        self._staged: dict[Hashable, bool] = {}

    def report(self, step: Work, at: Sizes) -> Report:
        sizes = {**self._sizes, **at}
        where: Any = {"module": self.module(step), "shapes": _shapes(step, sizes)}
        if isinstance(step, LibraryCall):
            return LibraryCallReport(step.name, step.expr.source, **where)
        if isinstance(step, Launch):
            if (key := kernel_at(step.kernel, sizes)) not in self._kernels:
                self._kernels[key] = _describe_kernel(step.kernel, sizes, self._gpu)
            return replace(self._kernels[key], **where)
        communication = step.communication
        return CollectiveReport(
            str(communication.kind),
            communication.mesh_axes,
            self.nbytes(step, at),
            communication.cause_at(at),
            self.is_staged(step, sizes),
            step.is_overlapped,
            **where,
        )

    def module(self, step: Work) -> str:
        made = results(step.communication.expr) if isinstance(step, Post) else step.written
        names = [tensor.name for tensor in reversed(made)]
        found = (module_of(self._sources.get(x, "")) or self._modules.get(x) for x in names)
        return next(filter(None, found), "")

    @cached_property
    def _modules(self) -> dict[str, str]:
        """An op that only moves an input or an output counts with its neighbour."""
        exprs, found = self._fusion.exprs(), dict[str, str]()
        for expr in exprs:
            before = expr.op.passes_values_on and found.get(expr.inputs[0].name)
            if module := module_of(expr.source) or before:
                found.update(dict.fromkeys((x.name for x in expr.outputs), module))
        for expr in reversed(exprs):
            for x in expr.inputs if (module := found.get(expr.outputs[0].name, "")) else ():
                if x.producer is not None and x.producer.op.passes_values_on:
                    found.setdefault(x.name, module)
        return found

    def is_staged(self, post: Post, sizes: Sizes) -> bool:
        source, own, shapes = post.source, post.communication, post.local_shapes(sizes)
        if own.is_routed or (source and not source.placement.is_row_major(source.tensor.extents)):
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


def kernel_at(kernel: Kernel, sizes: Sizes) -> Hashable:
    """Equal for two launches that do the same work."""
    nest = kernel.nest
    shapes = (x.buffer.extents for x in nest.pointers)
    extents = (*(loop.size for loop in (*nest.rows, *nest.reduced)), *map(product, shapes))
    return kernel, evaluate_all(extents, sizes)


def _shapes(step: Work, sizes: Sizes) -> Shapes:
    if isinstance(step, Post):
        return tuple(dict.fromkeys(tuple(x) for x in step.local_shapes(sizes) if x is not None))
    if isinstance(step, Launch):
        return tuple(dict.fromkeys(evaluate_all(x.extents, sizes) for x in step.written))
    return tuple(evaluate_all(view.tensor.extents, sizes) for view in step.inputs)


def brief(text: str) -> str:
    return _LIBRARY_FOLDER.sub("", text)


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


def in_units(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
