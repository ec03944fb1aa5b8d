"""One rank's host program, as data."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.formats.printer import indented
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.ops.attrs import RowCountAttrs
from shardfuse.multidevice.handoffs import Tag
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.runtime.kernels.kernel import Kernel
from shardfuse.runtime.scheduling.steps import Alloc, Launch, LibraryCall, View


@dataclass(frozen=True)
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
Step = Alloc | Launch | LibraryCall | Post | Wait | Free | CountRows | Verdict | Handoff | Pause


def allocated_by(step: Step) -> list[TensorView]:
    if isinstance(step, Alloc | Fetch):
        return [step.buffer]
    return step.written if isinstance(step, LibraryCall) else []


@dataclass(frozen=True)
class HostProgram:
    inputs: tuple[Val, ...]
    steps: tuple[Step, ...]
    # A bare TensorView is an output of a mesh that this rank is not in; None is a delivered one.
    outputs: tuple[View | TensorView | None, ...]
    updated: tuple[str, ...]  # the inputs that it writes
    has_courier: bool = False  # as one more argument

    @property
    def handoffs(self) -> tuple[tuple[bool, Tag], ...]:
        """As `Courier.begin` takes them."""
        steps = (step for step in self.steps if isinstance(step, Fetch | Deliver))
        return tuple((isinstance(step, Fetch), step.tag) for step in steps)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    def __str__(self) -> str:
        inputs = ", ".join(value.name for value in self.inputs)
        outputs = (
            f"zeros({list(o.extents)})" if isinstance(o, TensorView) else o for o in self.outputs
        )
        heading = f"%HostIrContainer {{ ({inputs}) -> ({', '.join(map(str, outputs))}) :"
        return "\n".join([heading, *indented(self.steps), "} // %HostIrContainer"])
