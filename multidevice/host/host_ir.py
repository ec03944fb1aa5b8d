"""One rank's host program, as data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.formats.printer import indented
from shardfuse.ir.graph.loops import Loop, Scope, Task
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.attrs import RowCountAttrs
from shardfuse.multidevice.handoffs import Tag
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.runtime.kernels.kernel import Kernel
from shardfuse.runtime.scheduling.steps import Alloc, Launch, LibraryCall, View


@dataclass(frozen=True, eq=False)
class Post:
    """Starts a collective. A rank has no `source` or no `target` if it is outside that mesh."""

    communication: Communication
    source: View | None
    target: TensorView | None
    others: tuple[View, ...] = ()  # the rest of a routed op's operands
    may_overwrite: bool = False
    is_overlapped: bool = False  # the rank computes before it waits

    @property
    def buffers(self) -> list[TensorView]:
        return [view.buffer for view in (self.source, *self.others) if view is not None]

    @property
    def written(self) -> list[TensorView]:
        return [] if self.target is None else [self.target]

    def local_shapes(self, sizes: Sizes) -> tuple[Sequence[int] | None, Sequence[int] | None]:
        """Of the source, less the unit axes of partial results, and of the target."""
        source, target, parts = self.source, self.target, len(self.communication.expr.axes)
        held = None if source is None else evaluate_all(source.tensor.extents[parts:], sizes)
        return held, None if target is None else evaluate_all(target.extents, sizes)

    def __str__(self) -> str:
        communication = self.communication
        root = "" if communication.root is None else f"root={communication.root}, "
        return (
            f"Communication {communication.expr.number} (type={communication.kind}, "
            f"team=({' '.join(map(str, communication.team))}), {root}input={self.source}, "
            f"output={self.target and self.target.name})"
        )


@dataclass(frozen=True)
class Wait:
    """Until here the collective may read its operands, and its result is not there."""

    post: Post

    @property
    def buffers(self) -> list[TensorView]:
        return [*self.post.buffers, *self.post.written]

    def __str__(self) -> str:
        return f"Wait Communication {self.post.communication.expr.number}"


@dataclass(frozen=True)
class Drain:
    """Waits for all the steps of a loop's collective that are in flight."""

    post: Post
    keeps_results: bool  # for the Waits to come

    @property
    def buffers(self) -> list[TensorView]:
        return []

    def __str__(self) -> str:
        return f"Drain Communication {self.post.communication.expr.number}"


@dataclass(frozen=True)
class Carry:
    """Gives a row-major view another name, under which a loop's next step finds it."""

    buffer: TensorView
    view: View

    @property
    def buffers(self) -> list[TensorView]:
        return [self.buffer, self.view.buffer]

    @property
    def written(self) -> list[TensorView]:
        return [self.buffer]

    def __str__(self) -> str:
        return f"{self.buffer.name} = Carry({self.view})"


@dataclass(frozen=True)
class Take:
    """Takes over what was carried, so that it can be freed before the step carries another."""

    buffer: TensorView
    carried: TensorView

    @property
    def buffers(self) -> list[TensorView]:
        return [self.buffer, self.carried]

    @property
    def written(self) -> list[TensorView]:
        return [self.buffer]

    def __str__(self) -> str:
        return f"{self.buffer.name} = Take({self.carried.name})"


@dataclass(frozen=True, eq=False)
class For:
    """It has those of the Loop's tasks in which this rank has a part."""

    loop: Loop
    tasks: Mapping[int, tuple[Step, ...]]

    @cached_property
    def order(self) -> tuple[tuple[int, int], ...]:
        return tuple(turn for turn in self.loop.order if turn[0] in self.tasks)

    @cached_property
    def buffers(self) -> list[TensorView]:
        used = (x for steps in self.tasks.values() for step in steps for x in step.buffers)
        return list(dict.fromkeys(used))

    @property
    def letters(self) -> dict[int, str]:
        """A short name for each task."""
        laps = (divmod(place, 26) for place in range(len(self.tasks)))
        return {
            n: chr(ord("A") + x) + "'" * lap for n, (lap, x) in zip(self.tasks, laps, strict=True)
        }

    @property
    def heading(self) -> str:
        letters = self.letters if len(self.tasks) > 1 else dict.fromkeys(self.tasks, "")
        turns = [f"{letters[task]}{step}" for task, step in self.order]
        shown = turns if len(turns) <= 24 else [*turns[:16], "...", *turns[-6:]]
        return f"{len(self.loop.steps)} steps of {self.loop.index}, in the order {' '.join(shown)}"

    def __str__(self) -> str:
        lines = [f"For {self.heading}:"]
        for number, steps in self.tasks.items():
            named = [f"Task {self.letters[number]}:", *indented(steps)]
            lines += indented(named if len(self.tasks) > 1 else steps)
        return "\n".join(lines)


@dataclass(frozen=True)
class Free:
    buffers: list[TensorView]

    def __str__(self) -> str:
        return f"Free({', '.join(buffer.name for buffer in self.buffers)})"


@dataclass(frozen=True)
class CountRows:
    """Reads a grouping's offsets. The later steps run at the sizes that they give."""

    expr: Expr
    offsets: View

    @property
    def buffers(self) -> list[TensorView]:
        return [self.offsets.buffer]

    def __str__(self) -> str:
        level = self.expr.attrs_as(RowCountAttrs).level
        return f"CountRows(grouping={level.grouping}, offsets={self.offsets})"


@dataclass(frozen=True)
class Verdict:
    """Every rank raises here if an earlier step has failed on any."""

    is_needed_on_gpu: bool

    @property
    def buffers(self) -> list[TensorView]:
        return []

    def __str__(self) -> str:
        return "RaiseIfAnyRankFailed"


@dataclass(frozen=True)
class Fetch:
    """Gets an input from the call's Courier."""

    tag: Tag
    buffer: TensorView

    @property
    def buffers(self) -> list[TensorView]:
        return [self.buffer]

    def __str__(self) -> str:
        return f"{self.buffer.name} = Fetch()"


@dataclass(frozen=True)
class Deliver:
    """Gives an output to the call's Courier. A rank outside its mesh has no `view`."""

    tag: Tag
    view: View | None

    @property
    def buffers(self) -> list[TensorView]:
        return [] if self.view is None else [self.view.buffer]

    def __str__(self) -> str:
        return f"Deliver({self.view})"


@dataclass(frozen=True)
class Release:
    """Lets go of a donated input's memory. Callers further up still hold the emptied tensor."""

    buffer: TensorView

    @property
    def buffers(self) -> list[TensorView]:
        return [self.buffer]

    def __str__(self) -> str:
        return f"Release({self.buffer.name})"


@dataclass(frozen=True)
class Pause:
    """The call returns here, with collectives in flight, and its caller goes on with it later."""

    @property
    def buffers(self) -> list[TensorView]:
        return []

    def __str__(self) -> str:
        return "Pause"


Handoff = Fetch | Deliver | Release
OfLoops = For | Carry | Take | Drain
Step = (
    Alloc
    | Launch
    | LibraryCall
    | Post
    | Wait
    | Free
    | CountRows
    | Verdict
    | Handoff
    | Pause
    | OfLoops
)


def allocated_by(step: Step) -> list[TensorView]:
    if isinstance(step, Alloc | Fetch | Carry | Take):
        return [step.buffer]
    return step.written if isinstance(step, LibraryCall) else []


def walk(steps: Iterable[Step], scope: Scope = ()) -> Iterator[tuple[Scope, Step]]:
    """Each step that is no For, once, with the tasks that it is in."""
    for step in steps:
        if isinstance(step, For):
            for number, own in step.tasks.items():
                yield from walk(own, (*scope, Task(step.loop, number)))
        else:
            yield scope, step


def unrolled(steps: Iterable[Step], at: Sizes | None = None) -> Iterator[tuple[Step, Sizes]]:
    """Each step that is no For, whenever it runs, with the indices of the loops around it."""
    for step in steps:
        if isinstance(step, For):
            for task, number in step.order:
                yield from unrolled(step.tasks[task], {**(at or {}), step.loop.index: number})
        else:
            yield step, at or {}


@dataclass(frozen=True)
class HostProgram:
    inputs: tuple[Val, ...]
    steps: tuple[Step, ...]
    # A bare TensorView is an output of a mesh that this rank is not in; None is a delivered one.
    outputs: tuple[View | TensorView | None, ...]
    updated: tuple[str, ...]  # the inputs that it writes
    has_courier: bool = False  # as one more argument
    # As in PlanOptions.
    internal: tuple[int, ...] = ()
    donated: tuple[int, ...] = ()
    # By a tensor's name. Layers share a step's ops, and so the first one's sources.
    sources: Mapping[str, str] = field(default_factory=dict)

    @property
    def handoffs(self) -> tuple[tuple[bool, Tag], ...]:
        """As `Courier.begin` takes them."""
        steps = (step for step, _ in unrolled(self.steps) if isinstance(step, Fetch | Deliver))
        return tuple((isinstance(step, Fetch), step.tag) for step in steps)

    @property
    def kernels(self) -> list[Kernel]:
        launches = (step for _, step in walk(self.steps) if isinstance(step, Launch))
        return list(dict.fromkeys(launch.kernel for launch in launches))

    def __str__(self) -> str:
        inputs = ", ".join(value.name for value in self.inputs)
        outputs = (
            f"zeros({list(o.extents)})" if isinstance(o, TensorView) else o for o in self.outputs
        )
        heading = f"%HostIrContainer {{ ({inputs}) -> ({', '.join(map(str, outputs))}) :"
        return "\n".join([heading, *indented(self.steps), "} // %HostIrContainer"])
