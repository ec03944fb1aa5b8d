"""What `explain` returns: all that a call will do on this rank, and why."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any

from shardfuse.codegen.cuda.schedule import Gpu
from shardfuse.errors import ShardfuseError
from shardfuse.files import write_whole
from shardfuse.ir.extent import Sizes
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.loops import indices_of
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.diagnostics.estimate import Estimate, estimate
from shardfuse.multidevice.diagnostics.page import Section, html_page
from shardfuse.multidevice.diagnostics.playback import Call
from shardfuse.multidevice.diagnostics.reports import (
    BreakReport,
    CollectiveReport,
    Entry,
    KernelReport,
    LibraryCallReport,
    Report,
    Reporter,
    Work,
    in_units,
)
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
from shardfuse.runtime.scheduling.steps import Launch


@dataclass(frozen=True, eq=False)
class _LoopReport:
    """A loop can have far more items than its body, so they are only described on demand."""

    loop: For
    reporter: Reporter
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
    # What every rank runs. A function that runs op by op has none.
    _call: Call | None = field(default=None, repr=False, compare=False)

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

    def estimate(self, cluster: Cluster, optimizer: str | None = None) -> Estimate:
        """Of the call and its backward, on all ranks. `optimizer` adds its state and its step."""
        if self._call is None:
            raise ShardfuseError(
                "a function that runs op by op has no program to estimate; its plan says why"
            )
        backward = self.backward._call if self.backward else None
        return estimate(self._call, backward, cluster, optimizer)

    def _after(self, earlier: Sequence[tuple[Plan, BreakReport]]) -> Plan:
        """With the programs before its graph's breaks."""
        steps = [step for plan, at in earlier for step in (*plan.steps, at)]
        own = {len(steps) + place: step for place, step in self._host_steps.items()}
        whole = self._with(earlier=[plan._call.part for plan, _ in earlier if plan._call])
        return replace(whole, _outline=(*steps, *self._outline), _host_steps=own)

    def _with(self, **known_of_call: Any) -> Plan:
        assert self._call is not None
        return replace(self, _call=replace(self._call, **known_of_call))

    @property
    def cuda_source(self) -> str:
        return "\n".join(dict.fromkeys(kernel.cuda_source for kernel in self.kernels))

    def html(
        self,
        path: str | PathLike[str] | None = None,
        cluster: Cluster | None = None,
        optimizer: str | None = None,
    ) -> str:
        """Returns a report as one self-contained page, and writes it to `path` if one is given.

        Its estimate is for `cluster`, or else for the nominal one that the plan was chosen for.
        """
        passes = {"Forward": self, "Backward": self.backward} if self.backward else {"Steps": self}
        sections = [plan._section(title) for title, plan in passes.items()]
        cost = (
            self.estimate(cluster or self._call.nominal_cluster, optimizer) if self._call else None
        )
        page = html_page(self._heading(), sections, cost, is_nominal=cluster is None)
        if path is not None:
            write_whole(path, page)
        return page

    def _section(self, title: str) -> Section:
        rows = list(self._rows())
        host_steps = {place: step for place, (_, step) in enumerate(rows) if step is not None}
        return Section(title, self._heading(), [row for row, _ in rows], host_steps, self._fusion)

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
            f"{totals['collective']} collectives ({in_units(totals['bytes'])})"
        ) + f", {len(self.breaks)} graph breaks" * bool(self.breaks)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        rows = [row for row, _ in self._rows()]
        cells = [(x.indented_kind.ljust(10), x.name, x.size, x.module, x.shapes) for x in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

        def line(row: Entry, own: Sequence[str]) -> str:
            padded = (
                f"{x:{side}{n}}" for x, side, n in zip(own, "<<><<", widths, strict=True) if n
            )
            return "  ".join(["", *padded, row.detail]).rstrip()

        return "\n".join([self._heading(), *map(line, rows, cells)])


def describe(
    fusion: Fusion,
    program: HostProgram,
    rank: int,
    sizes: Sizes,
    gpu: Gpu,
    courier: Rehearsal | None = None,
    call: Call | None = None,
) -> Plan:
    steps: list[Report | _LoopReport] = []
    host_steps: dict[int, Work] = {}
    reporter = Reporter(fusion, program, sizes, gpu)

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
    return Plan(rank, tuple(steps), fusion, program, sizes, host_steps, _call=call)
