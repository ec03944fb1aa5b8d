"""One rank's host program: the global order of groups, projected onto that rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from shardfuse.codegen.indexing import Placement
from shardfuse.dump import NO_DUMPS, Dumper
from shardfuse.ir.extent import Shape, Sizes, evaluate_all
from shardfuse.ir.ops import ASSIGN
from shardfuse.ir.printer import indented, print_math
from shardfuse.ir.tensor_view import TensorView, tensors
from shardfuse.ir.values import Val
from shardfuse.multidevice.arguments import with_sizes
from shardfuse.multidevice.communication import Communication
from shardfuse.multidevice.localize import Localizer
from shardfuse.runtime.kernel import Kernel
from shardfuse.runtime.schedule import schedule
from shardfuse.runtime.steps import Alloc, Call, Launch, View
from shardfuse.segmenter import SegmentCandidateFinderOptions, SegmentedFusion
from shardfuse.segmenter.groups import COMMUNICATION
from shardfuse.segmenter.search import Log


@dataclass(frozen=True)
class Post:
    """Starts a collective. A rank has no `source` or no `target` if it is outside that mesh."""

    communication: Communication
    source: View | None
    target: TensorView | None
    may_overwrite: bool = False

    @property
    def buffers(self) -> list[TensorView]:
        return [] if self.source is None else [self.source.buffer]

    def local_shapes(self, sizes: Sizes) -> tuple[Sequence[int] | None, Sequence[int] | None]:
        """Of the source, less the unit axes of partial results, and of the target."""
        parts = len(self.communication.expr.attrs.axes)
        return (
            None
            if self.source is None
            else evaluate_all(self.source.tensor.extents[parts:], sizes),
            None if self.target is None else evaluate_all(self.target.extents, sizes),
        )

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
    post: Post

    @property
    def buffers(self) -> list[TensorView]:
        return [] if self.post.target is None else [self.post.target]

    def __str__(self) -> str:
        return f"Wait Communication {self.post.communication.expr.number}"


@dataclass(frozen=True)
class Free:
    buffers: list[TensorView]

    def __str__(self) -> str:
        return f"Free({', '.join(buffer.name for buffer in self.buffers)})"


Step = Alloc | Launch | Call | Post | Wait | Free


@dataclass(frozen=True)
class HostProgram:
    inputs: tuple[Val, ...]
    steps: tuple[Step, ...]
    # A bare TensorView is an output of a mesh that this rank is not in.
    outputs: tuple[View | TensorView, ...]
    updated: tuple[str, ...]  # the inputs that it writes

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    def __str__(self) -> str:
        inputs = ", ".join(value.name for value in self.inputs)
        outputs = (o if isinstance(o, View) else f"zeros({list(o.extents)})" for o in self.outputs)
        heading = f"%HostIrContainer {{ ({inputs}) -> ({', '.join(map(str, outputs))}) :"
        return "\n".join([heading, *indented(self.steps), "} // %HostIrContainer"])


def project(
    segmented: SegmentedFusion,
    rank: int,
    strides: Sequence[Shape | None],
    options: SegmentCandidateFinderOptions,
    log: Log | None,
    dump: Dumper = NO_DUMPS,
) -> HostProgram:
    """`strides` has an entry for each tensor input: None where it is row-major."""
    whole = segmented.fusion
    localizer = Localizer(whole, rank)
    inputs = [localizer.shard(v) if isinstance(v, TensorView) else v for v in whole.inputs()]
    # By name, the shards that this rank has so far.
    views: dict[str, View] = {}
    for tensor, shard, given in zip(tensors(whole.inputs()), tensors(inputs), strides, strict=True):
        if localizer.holds(tensor):
            dense = Placement.dense(shard)
            placement = (
                dense if given is None else Placement(shard, with_sizes(given, shard.extents))
            )
            views[shard.name] = View(shard, placement)
    steps: list[Step] = []
    for group in segmented.groups:
        if group.scheduler != COMMUNICATION:
            local = localizer.localize(group)
            dump("fusion_ir_presched", partial(print_math, local))
            placements = {x.name: views[x.name].placement for x in tensors(local.inputs())}
            local_steps, results = schedule(local, placements, options, log)
            views |= {view.tensor.name: view for view in results}
            steps += local_steps
            continue
        communication = Communication.of(group.exprs[0], rank)
        if rank in communication.team:
            (source,), (result,) = group.inputs, group.outputs
            target = localizer.shard(result) if localizer.holds(result) else None
            steps += [post := Post(communication, views.get(source.name), target), Wait(post)]
            if target is not None:
                views[target.name] = View(target, Placement.dense(target))
    outputs = [views.get(tensor.name) or localizer.shard(tensor) for tensor in whole.returned()]
    kept = {*tensors(inputs), *(output.buffer for output in outputs if isinstance(output, View))}
    updated = (expr.inputs[1].name for expr in whole.exprs() if expr.op is ASSIGN)
    return HostProgram(tuple(inputs), _with_frees(steps, kept), tuple(outputs), tuple(updated))


def _with_frees(steps: Sequence[Step], kept: set[TensorView]) -> tuple[Step, ...]:
    """Frees each buffer after its last use, and lets a collective that is that use work in it."""
    needed_later = set(kept)
    backwards: list[Step] = []
    for step in reversed(steps):
        ending = [buffer for buffer in dict.fromkeys(step.buffers) if buffer not in needed_later]
        needed_later.update(ending)
        if ending:
            backwards.append(Free(ending))
        backwards.append(
            replace(step, may_overwrite=bool(ending)) if isinstance(step, Post) else step
        )
    return tuple(reversed(backwards))
