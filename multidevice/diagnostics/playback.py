"""Plays one rank's host programs with no data, and lists what takes time or memory.

A buffer is a Python object here too, so it is let go just when a real call would let go of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch

from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.ops.attrs import AttentionAttrs
from shardfuse.ir.tiling import mesh_axes
from shardfuse.launch.transport import Kind
from shardfuse.multidevice import cost
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.diagnostics.reports import Reporter, Work, bytes_touched, kernel_at
from shardfuse.multidevice.handoffs import Courier
from shardfuse.multidevice.host import host_ir as host
from shardfuse.multidevice.host.exchange import IN_PLACE
from shardfuse.multidevice.host.host_ir import HostProgram
from shardfuse.multidevice.host.variables import indexed_variables, wait_name
from shardfuse.runtime.scheduling.steps import Alloc, Launch, LibraryCall, View
from shardfuse.runtime.torch_types import TORCH_DTYPES

PRODUCTS, ATTENTION, KERNELS, OTHER_CALLS = "products", "attention", "kernels", "other calls"
INPUTS, STATE, GRADIENTS, ACTIVATIONS = (
    "parameters and inputs", "optimizer state", "gradients", "activations",
)  # fmt: skip
# The host's own work, in launches: for each tensor that a program takes or gives, and each errand.
_LAUNCHES_A_TENSOR, _LAUNCHES_AN_ERRAND = 1, 8


class Part(NamedTuple):
    """One rank's part of one program."""

    program: HostProgram
    sizes: Sizes
    reporter: Reporter


class PlayedCourier(Courier, Protocol):
    averages: dict[str, torch.Tensor]


class ReplicaOf(NamedTuple):
    """For a program that knows only the ranks of its replica."""

    ranks: Sequence[int]  # as the job numbers them
    job_size: int
    # For a rank of the job, the Couriers of this pass and of the backward that follows.
    couriers: Callable[[int, Player], Sequence[PlayedCourier]]


@dataclass(frozen=True)
class Call:
    """A forward or a backward, on every rank."""

    part: Callable[[int], Part]  # by rank
    ranks: Callable[[], Sequence[int]]  # one of each kind
    size: int  # of the job that it needs
    cluster: Cluster  # that its plan was chosen for
    earlier: Sequence[Callable[[int], Part]] = ()  # before the breaks of its graph
    # For a backward: its donated inputs are the forward's outputs from this one on.
    first_taken: int = 0
    replica: ReplicaOf | None = None

    @property
    def devices(self) -> int:
        return self.replica.job_size if self.replica else self.size

    @property
    def nominal_cluster(self) -> Cluster:
        return replace(self.cluster, devices=max(self.cluster.devices, self.devices))


def unlike_ranks(fusion: Fusion, meshes: Sequence[DeviceMesh]) -> list[int]:
    """Of those that are in the same meshes, the first, to which every cut gives the most.

    Where causal attention is cut by its queries, the last has the most to do, and is played too.
    """
    alike: dict[Hashable, list[int]] = {}
    for rank in dict.fromkeys(rank for mesh in meshes for rank in mesh.ranks):
        alike.setdefault(tuple(rank in mesh for mesh in meshes), []).append(rank)
    causal = (x for x in fusion.exprs() if isinstance(x.attrs, AttentionAttrs) and x.attrs.causal)
    is_uneven = any(mesh_axes(layout_of(operands(expr)[0]).axes[-2]) for expr in causal)
    return sorted({own[end] for own in alike.values() for end in (0, -is_uneven)}) or [0]


class Busy(NamedTuple):
    """The host makes so many launches, and then the device works."""

    kind: str
    seconds: float
    launches: float = 1
    module: str = ""


class Posted(NamedTuple):
    key: Hashable  # the same on all ranks of the team
    kind: Kind
    seconds: float
    team: tuple[int, ...]


class Awaited(NamedTuple):
    key: Hashable


@dataclass(eq=False, slots=True)
class Memory:
    nbytes: int
    role: str


class Change(NamedTuple):
    memory: Memory
    sign: int


Event = Busy | Posted | Awaited | Change


class Buffer:
    __slots__ = ("_events", "memory")

    def __init__(self, events: list[Event], nbytes: int, role: str = ACTIVATIONS) -> None:
        self._events, self.memory = events, Memory(nbytes, role)
        events.append(Change(self.memory, 1))

    def __del__(self) -> None:
        self._events.append(Change(self.memory, -1))


Buffers = list[Buffer | None]


class _Price(NamedTuple):
    """Of a step, at one set of sizes."""

    busy: Busy
    # For a collective: the Posted with no key, and the bytes of the copies that it is staged in.
    posted: Posted | None = None
    staged: int = 0


class Player:
    """For one rank, as the job numbers them."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.events: list[Event] = []
        self._held: list[Buffer] = []
        self._runs = 0
        self._prices: dict[Hashable, _Price] = {}
        self._kernel_bytes: dict[Hashable, int] = {}

    def hold(self, nbytes: int, role: str = INPUTS) -> Buffer:
        """For the whole step."""
        self._held.append(Buffer(self.events, nbytes, role))
        return self._held[-1]

    def inputs(self, part: Part) -> Buffers:
        """Those that are fetched take no memory until then."""
        fetched = {x.buffer for _, x in host.walk(part.program.steps) if isinstance(x, host.Fetch)}
        used = {x for _, step in host.walk(part.program.steps) for x in step.buffers} - fetched
        return [
            self.hold(_bytes(x, part.sizes)) if x in used and isinstance(x, TensorView) else None
            for x in part.program.inputs
        ]

    def play(
        self, part: Part, given: Buffers, ranks: Sequence[int] = (), courier: Courier | None = None
    ) -> Buffers:
        """It empties `given`. `ranks` says what the job calls the program's ranks."""
        self._runs += 1
        count = len(part.program.inputs) + len(part.program.outputs)
        self.events.append(Busy(KERNELS, 0, count * _LAUNCHES_A_TENSOR))
        return _to_its_end(self._run(part, given, ranks, courier, ("call", self._runs)))

    def start(self, part: Part, given: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """For a Courier's errand. It runs up to its pause, and returns what does the rest."""
        self.events.append(Busy(KERNELS, 0, _LAUNCHES_AN_ERRAND))
        held = list(given)
        running = self._run(part, [None] * len(held), (), None, ("errand", len(self.events)))
        next(running)

        def finish() -> list[torch.Tensor]:
            pairs = zip(part.program.outputs, _to_its_end(running), strict=True)
            held.clear()
            return [_as_tensor(view, buffer, part.sizes) for view, buffer in pairs]

        return finish

    def broadcast(self, team: tuple[int, ...], nbytes: int) -> None:
        seconds = cost.collective_seconds(self.cluster, Kind.broadcast, team, nbytes)
        key = "errand", len(self.events)
        self.events += Posted(key, Kind.broadcast, seconds, team), Awaited(key)

    def _run(
        self, part: Part, given: Buffers, ranks: Sequence[int], courier: Any, name: Hashable
    ) -> Generator[None, None, Buffers]:
        program, events = part.program, self.events
        indices = indexed_variables(program.steps)
        loops = (x.loop for x in program.steps if isinstance(x, host.For))
        pipelines = {loop.index for loop in loops if loop.is_pipeline}
        values: dict[Hashable, Any] = dict(
            zip((x.name for x in program.inputs), given, strict=True)
        )
        given.clear()
        # By variable and step: a collective's key, its result, and what it reads until its end.
        in_flight: dict[str, dict[Hashable, tuple[Any, ...]]] = {}
        size_of = cache(lambda tensor: _bytes(tensor, part.sizes))

        def variable(own: str) -> Hashable:
            return (own, *map(at.get, indices[own])) if own in indices else own

        def new(tensor: TensorView) -> Buffer:
            return Buffer(events, size_of(tensor))

        if courier is not None:
            courier.begin(program.handoffs)
        for step, at in host.unrolled(program.steps):
            match step:
                case Alloc(buffer, reuse):
                    values[variable(buffer.name)] = (
                        values.get(variable(reuse.name)) if reuse else new(buffer)
                    )
                case Launch() | LibraryCall():
                    for buffer in step.written if isinstance(step, LibraryCall) else ():
                        values[variable(buffer.name)] = new(buffer)
                    events.append(self._price(part, step, at, pipelines, ranks).busy)
                case host.Post(communication, source, target):
                    read = source and values.get(variable(source.buffer.name))
                    key, result, staged = None, read, None
                    if not communication.is_idle({**part.sizes, **at}):
                        busy, posted, nbytes = self._price(part, step, at, pipelines, ranks)
                        assert posted is not None
                        key = name, communication.expr.number, *at.values()
                        staged = Buffer(events, nbytes) if nbytes else None
                        if not (read and step.may_overwrite and communication.kind in IN_PLACE):
                            result = target and new(target)
                        events += busy, posted._replace(key=key)
                    flying = in_flight.setdefault(wait_name(step), {})
                    flying[variable(wait_name(step))] = key, result, read, staged
                    del read, result, staged
                case host.Wait(post):
                    flying = in_flight[wait_name(post)]
                    events.append(Awaited(flying[own := variable(wait_name(post))][0]))
                    values[post.target and variable(post.target.name)] = flying.pop(own)[1]
                    values.pop(None, None)
                case host.Drain(post, keeps_results):
                    flying = in_flight.get(wait_name(post), {})
                    for own in list(flying):
                        events.append(Awaited(flying[own][0]))
                        flying[own] = flying[own][:2]
                    if not keeps_results:
                        flying.clear()
                case host.Carry(buffer, view):
                    values[variable(buffer.name)] = values.get(variable(view.buffer.name))
                case host.Take(buffer, carried):
                    values[variable(buffer.name)] = values.pop(variable(carried.name))
                case host.Free() | host.Release():
                    for buffer in step.buffers:
                        values.pop(variable(buffer.name), None)
                case host.Fetch(tag, buffer) if courier is not None:
                    values[buffer.name] = courier.fetch(tag)
                case host.Deliver(tag, view) if courier is not None:
                    held = view and values.get(variable(view.buffer.name))
                    courier.deliver(tag, view and _as_tensor(view, held, part.sizes))
                    del held
                case host.Pause():
                    yield
        if courier is not None:
            courier.end()
        return [values.get(x.buffer.name) if isinstance(x, View) else None for x in program.outputs]

    def _price(
        self, part: Part, step: Work, at: Sizes, pipelines: set[str], ranks: Sequence[int]
    ) -> _Price:
        """Every microbatch counts as the first, which is the largest."""
        own = {index: number for index, number in at.items() if index not in pipelines}
        if (key := (id(step), *own.values())) not in self._prices:
            sizes, module = {**part.sizes, **own}, part.reporter.module(step)
            if isinstance(step, host.Post):
                self._prices[key] = self._of_collective(part, step, own, ranks)
            else:
                self._prices[key] = _Price(Busy(*self._computing(step, sizes), module=module))
        return self._prices[key]

    def _computing(self, step: Launch | LibraryCall, sizes: Sizes) -> tuple[str, float]:
        cluster = self.cluster
        if isinstance(step, Launch):
            if (key := kernel_at(step.kernel, sizes)) not in self._kernel_bytes:
                nest = step.kernel.nest
                self._kernel_bytes[key] = bytes_touched(nest, [*nest.loads, *nest.stores], sizes)
            return KERNELS, self._kernel_bytes[key] / cluster.memory_rate
        views = [*step.inputs, *step.outputs]
        shapes = [evaluate_all(view.tensor.extents, sizes) for view in views]
        touched = [min(_bytes(x.tensor, sizes), _bytes(x.buffer, sizes)) for x in views]
        if not step.outputs:  # it copies its last operand into a part of the first
            touched = touched[-1:] * 2
        seconds = sum(touched) / cluster.memory_rate
        if not (flops := cost.flops_of(step.expr, shapes, sizes)):
            return OTHER_CALLS, seconds
        seconds += cost.computing_seconds(cluster, step.expr, views[0].tensor.data_type, flops)
        return ATTENTION if isinstance(step.expr.attrs, AttentionAttrs) else PRODUCTS, seconds

    def _of_collective(
        self, part: Part, post: host.Post, at: Mapping[str, int], ranks: Sequence[int]
    ) -> _Price:
        kind, team = post.communication.kind, post.communication.team
        team = tuple(ranks[rank] for rank in team) if ranks else team
        nbytes = part.reporter.nbytes(post, at)
        staged = nbytes * part.reporter.is_staged(post, {**part.sizes, **at})
        staged *= 1 + post.communication.is_routed  # its rows are packed, and arrive packed
        copied = staged or nbytes * (kind in IN_PLACE and not post.may_overwrite)
        busy = Busy(
            KERNELS, 2 * copied / self.cluster.memory_rate, module=part.reporter.module(post)
        )
        seconds = cost.collective_seconds(self.cluster, kind, team, nbytes)
        return _Price(busy, Posted(None, kind, seconds, team), staged)


def _bytes(tensor: TensorView, sizes: Sizes) -> int:
    return math.prod(evaluate_all(tensor.extents, sizes)) * tensor.data_type.itemsize


def _to_its_end(running: Generator[None, None, Buffers]) -> Buffers:
    while True:
        try:
            next(running)
        except StopIteration as end:
            return list(end.value)


def _as_tensor(view: View | TensorView | None, buffer: object, sizes: Sizes) -> torch.Tensor:
    """For a Courier. It has no data, and keeps the buffer alive."""
    assert view is not None
    own = view.tensor if isinstance(view, View) else view
    shape, dtype = evaluate_all(own.extents, sizes), TORCH_DTYPES[own.data_type]
    vars(made := torch.empty(shape, dtype=dtype, device="meta"))["buffer"] = buffer
    return made
