"""Part of a capture, with its inputs and outputs placed, as one Fusion that can run."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache, lru_cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, cast

import torch

from shardfuse.errors import InputError, ShardingError
from shardfuse.frontend.checking import check_every_value
from shardfuse.frontend.ops.recorder import RECORDED_LINE
from shardfuse.frontend.pytorch.compiler.microbatches import mark_batch
from shardfuse.frontend.pytorch.graph.nodes import Node, Value, needed
from shardfuse.frontend.pytorch.lowering.translation import Translation
from shardfuse.frontend.pytorch.placed import Distribution, Placed
from shardfuse.frontend.pytorch.specs import P, layout_for
from shardfuse.garbage import collector_paused
from shardfuse.ir import ops
from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.tiling import MeshLevel
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.execution import sharding
from shardfuse.multidevice.execution.arguments import KnownSizes
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.execution.listing import Order
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.multidevice.handoffs import Courier, Handoffs, Rehearsal, Tag
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.multidevice.propagation.stages import propagate_over_stages
from shardfuse.runtime.torch_types import TORCH_DTYPES

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.graph.symbols import Extents, Numbers

_JOINS = {"sum": "sum", "avg": "mean", "product": "prod", "max": "max", "min": "min"}
# A result's global shape, its distribution, and whether this rank has a part of it.
Output = tuple[tuple[int, ...], Distribution | None, bool]


class Want(Enum):
    WHOLE = auto()  # on every rank of the job
    PROPAGATED = auto()
    SAVED = auto()  # for the backward: as propagated, and free to share memory


@dataclass(frozen=True)
class Ports:
    inputs: Mapping[Value, Distribution | None]
    outputs: Sequence[tuple[Value, Want | P | Distribution]]
    updates: Mapping[Value, Value]
    source: str
    filled: Mapping[Value, int] = field(default_factory=dict)
    plan_options: PlanOptions = field(default_factory=PlanOptions)
    # The inputs among which to look for the batch, if there are microbatches.
    data: Collection[Value] = ()
    # The inputs that may be sent to another stage, as weights never are.
    activations: Collection[Value] = ()
    # Casts of inputs, each with its input. One that is stored in shards is cast and then gathered.
    casts: Mapping[Value, Value] = field(default_factory=dict)
    # What goes through a Courier: inputs, of which a call may leave out the last, and outputs.
    fetched: Mapping[Value, Tag] = field(default_factory=dict)
    delivered: Mapping[int, Tag] = field(default_factory=dict)
    # Inputs that a call passes as aliases of its own, so that they are freed as it goes.
    donated: Collection[Value] = ()
    is_backward: bool = False
    order: Order | None = None

    def is_internal(self, want: Want | P | Distribution) -> bool:
        return want is Want.SAVED or (self.is_backward and isinstance(want, Distribution))


@dataclass(eq=False)
class Invocation:
    """What follows from one call's numbers, to be kept for the calls like it."""

    known: KnownSizes
    floats: list[Any]
    # Known after the first run.
    outputs: Sequence[Output] = ()
    plan: GlobalPlan | None = None


class Program:
    @collector_paused()
    def __init__(
        self,
        nodes: Sequence[Node],
        ports: Ports,
        extents: Extents | None = None,
        numbers: Numbers = (),
    ) -> None:
        self._extents = extents
        self._ports = ports
        count = ports.plan_options.microbatches
        self._translation = translation = Translation(extents, numbers, count)
        self.fusion = fusion = translation.fusion
        # Ops inherit a mesh that is set before they are recorded, so these are written last.
        self._layouts: dict[TensorView, Layout] = {}
        self._whole: list[TensorView] = []
        self._cast_shards: dict[Value, TensorView] = {}
        token = RECORDED_LINE.set(ports.source)
        try:
            targets = self._record(nodes)
        finally:
            RECORDED_LINE.reset(token)
        for scalar in translation.floats.values():
            fusion.add_input(scalar)
        self._floats = extents.symbols.compiled(list(translation.floats)) if extents else None
        fusion.freeze()
        self._has_mesh = self._place()
        if count > 1:
            mark_batch(fusion, [targets[value] for value in ports.data or targets], count)
        fetched = ((n, ports.fetched[x]) for n, x in enumerate(ports.inputs) if x in ports.fetched)
        stored = set(ports.fetched.values())
        in_terms = (place for place, tag in ports.delivered.items() if tag in stored)
        self.handoffs = Handoffs(tuple(fetched), tuple(ports.delivered.items()), tuple(in_terms))
        donated = tuple(n for n, value in enumerate(ports.inputs) if value in ports.donated)
        internal = tuple(n for n, (_, want) in enumerate(ports.outputs) if ports.is_internal(want))
        options = replace(
            ports.plan_options, handoffs=self.handoffs, donated=donated, internal=internal
        )
        self.executor = Executor(fusion, plan_options=options, order=ports.order)
        self._placeholders = {n: self._without_data(n, ()) for n, _ in self.handoffs.fetched}
        # The inputs that are not simply their local tensors.
        self._special = [
            (place, distribution)
            for place, distribution in enumerate(ports.inputs.values())
            if distribution is not None and (distribution.partial or not distribution.is_held())
            if place not in self._placeholders
        ]
        has_effects = len(fusion.returned()) > len(ports.outputs)
        self.takes_shards_as_is = not (
            self._special or self.handoffs or translation.floats or has_effects
        )
        self._returned = lru_cache(maxsize=1)(_returned)

    def invocation(self, numbers: Numbers = ()) -> Invocation:
        if self._extents is None or self._floats is None:
            return Invocation((), [])
        return Invocation(self._extents.known(numbers), self._floats(*numbers))

    def inputs(self, given: Sequence[torch.Tensor], call: Invocation) -> list[Any]:
        """As the Fusion takes them, from this rank's local tensors."""
        left_out = [None] * (len(self._ports.inputs) - len(given))
        inputs: list[Any] = [*given, *left_out, *call.floats]
        for place, placeholder in self._placeholders.items():
            inputs[place] = placeholder
        for place, distribution in self._special:
            local = given[place]
            if distribution.is_held():
                inputs[place] = local[(None,) * len(distribution.partial)]
            else:
                shape = self._without_data(place, call.known).shape
                inputs[place] = local.new_empty(()).expand(shape)
        return inputs

    def run(
        self, given: Sequence[torch.Tensor], call: Invocation, courier: Courier | None = None
    ) -> list[Placed]:
        """An output that was delivered has no local tensor."""
        executor = self.executor
        inputs = given if self.takes_shards_as_is else self.inputs(given, call)
        outputs: Any
        if courier is None:
            outputs = executor.run(inputs, None, (), call.known)
        elif self.handoffs:
            outputs = executor.run_with(courier, inputs, call.known)
        else:  # other replicas' programs may have some
            courier.begin(())
            outputs = executor.run(inputs, None, (), call.known)
            courier.end()
        assert executor.latest is not None
        if call.plan is not executor.latest.plan:
            self._note_plan(call, executor.latest.plan)
        for place, (shape, where, is_held) in enumerate(call.outputs):
            local = outputs[place] if is_held else _nothing(outputs[place])
            outputs[place] = tuple.__new__(Placed, (local, shape, where))  # a third of Placed()
        return cast(list[Placed], outputs[: len(self._ports.outputs)])

    def explain(
        self,
        given: Sequence[torch.Tensor] | None,
        call: Invocation,
        courier: Rehearsal | None = None,
    ) -> Plan:
        """Given no tensors, it takes them to be contiguous."""
        if given is None:
            shards = (self._without_data(n, call.known) for n in range(len(self._ports.inputs)))
            inputs = [*shards, *call.floats]
        else:
            inputs = self.inputs(given, call)
        plan, made = self.executor.rehearse(inputs, call.known, courier)
        self._note_plan(call, made)
        return plan

    def check(self, given: Sequence[torch.Tensor], call: Invocation) -> None:
        self.executor.agree(inputs := self.inputs(given, call), call.known)
        check_every_value(self.fusion, inputs, call.known)

    def distributions(self, call: Invocation) -> list[Distribution | None]:
        """The outputs', in symbols, so that a program that takes them serves every size too."""
        assert call.plan is not None
        pairs = zip(self._returned(call.plan), call.outputs, strict=True)
        return [where and Distribution.of(layout) for (_, layout), (_, where, _) in pairs]

    def _without_data(self, place: int, known: KnownSizes) -> torch.Tensor:
        """This rank's shard of an input; outside its mesh, that of the first rank."""
        tensor, rank = self.fusion.inputs()[place], Communicator.instance().rank()
        assert isinstance(tensor, TensorView)
        shape = tensor.extents
        if (mesh := tensor.mesh) is not None:
            shape = layout_of(tensor).local_shape(shape, rank if rank in mesh else mesh.ranks[0])
        dtype = TORCH_DTYPES[tensor.data_type]
        return torch.empty(evaluate_all(shape, dict(known)), dtype=dtype, device="meta")

    def _note_plan(self, call: Invocation, plan: GlobalPlan) -> None:
        call.plan, call.outputs = plan, self._describe_outputs(plan, dict(call.known))

    def _describe_outputs(self, plan: GlobalPlan, sizes: Sizes) -> list[Output]:
        described = []
        # A KV cache is many tensors of one shape and layout.
        at_sizes = cache(lambda layout, shape: Distribution.at_sizes(layout, shape, sizes))
        wants = [want for _, want in self._ports.outputs]
        for (tensor, layout), want in zip_longest(self._returned(plan), wants):
            shape, where = evaluate_all(tensor.extents, sizes), None
            if isinstance(want, Distribution):
                where = want
            elif isinstance(want, P):
                where = Distribution.of_spec(want, layout.mesh, shape)
            elif self._has_mesh and want is not Want.WHOLE:
                where = at_sizes(layout, shape)
            described.append((shape, where, where is None or where.is_held()))
        return described

    def _record(self, nodes: Sequence[Node]) -> dict[Value, TensorView]:
        """The inputs, the ops that are needed, the outputs and the updates. Returns the inputs."""
        ports, translation, fusion = self._ports, self._translation, self.fusion
        targets = {value: self._add_input(value) for value in ports.inputs}
        for narrow, weight in ports.casts.items():
            self._cast_before_gather(narrow, targets[weight], ports.inputs[weight])
        for value, number in ports.filled.items():
            full = torch.ops.aten.full.default
            translation.add(Node(full, (number,), {}, (value,), ports.source))
        ends = [*(value for value, _ in ports.outputs), *ports.updates.values()]
        steps = needed(nodes, ends, translation.tensors.keys())
        # For each value, whether the effects before it went well, if there are any.
        went_well: dict[Value | None, TensorView | None] = {}
        so_far: TensorView | None = None
        for node in steps:
            translation.add(node)
            if node.is_effect:
                (own,) = (translation.tensors[value] for value in node.results if value)
                so_far = own if so_far is None else translation.ops.logical_and(so_far, own)
            went_well |= dict.fromkeys(node.results, so_far)
        views = {value: node for node in steps if node.is_view for value in node.results}
        taken: dict[TensorView, Value] = {}
        for value, want in ports.outputs:
            fusion.add_output(self._output(value, want, views, taken))
        if so_far is not None:  # an output is what keeps the effects alive
            fusion.add_output(so_far)
        for start, end in ports.updates.items():
            new = translation.tensors[end]
            if (may_update := went_well.get(end)) is not None:
                new = translation.ops.where(may_update, new, translation.tensors[start])
            fusion.add_output(translation.ops._assign(new, targets[start]))
        return targets

    def _add_input(self, value: Value) -> TensorView:
        translation, distribution = self._translation, self._ports.inputs[value]
        dtype, shape = translation.dtype(value, self._ports.source), translation.shape(value)
        is_updated, fd = value in self._ports.updates, translation.ops
        if distribution is None:
            tensor = used = self.fusion.new_tensor(dtype, shape)
            tensor.is_host_scalar = not shape
            self._whole += [tensor] * is_updated
        else:
            mesh, partial = distribution.mesh, distribution.partial
            if partial and (is_updated or not all(how in _JOINS for _, how in partial)):
                raise InputError(
                    f"the call at {self._ports.source} cannot use a DTensor that is Partial in "
                    "this way; redistribute it first"
                )
            parts = [(MeshLevel(along, mesh.axis_size(along)),) for along, _ in partial]
            counts = (level.ways for (level,) in parts)
            tensor = used = self.fusion.new_tensor(dtype, (*counts, *shape))
            self._layouts[tensor] = Layout(mesh, (*parts, *distribution.layout.axes))
            for _, how in partial:
                used = fd.cast(getattr(fd, _JOINS[how])(used, [0]), dtype)
            if distribution.in_use != distribution.layout:
                self._layouts[used := fd.set(used)] = distribution.in_use
        tensor.pins_ops = value not in self._ports.activations
        self.fusion.add_input(tensor)
        translation.tensors[value] = used
        return tensor

    def _cast_before_gather(
        self, narrow: Value, weight: TensorView, where: Distribution | None
    ) -> None:
        if where is not None and where.in_use != where.layout:
            translation, fd = self._translation, self._translation.ops
            shard = fd.cast(weight, translation.dtype(narrow, self._ports.source))
            translation.tensors[narrow] = used = fd.set(shard)
            self._layouts[shard], self._layouts[used] = where.layout, where.in_use
            self._cast_shards[narrow], shard.pins_ops = shard, True

    def _output(
        self,
        value: Value,
        want: Want | P | Distribution,
        views: Mapping[Value | None, Node],
        taken: dict[TensorView, Value],
    ) -> TensorView:
        """A rule may give a view, or its operand, where torch makes a new tensor.

        `taken` has the tensors whose memory is a result's, each with its owner in eager.
        """
        if want is Want.SAVED and value in self._cast_shards:
            return self._cast_shards[value]
        base, is_new = value, True
        while (view := views.get(base)) is not None:
            base, is_new = view.arguments[0], is_new and view.name in ("alias", "detach")
        fd, is_strided = self._translation.ops, False
        holder = tensor = self._translation.tensors[value]
        while holder.producer is not None and holder.producer.op.kind is ops.OpKind.VIEW:
            is_strided |= holder.producer.op in (ops.SLICE, ops.PERMUTE, ops.EXPAND)
            holder = operands(holder.producer)[0]
        # A strided result that is passed back in, as a KV cache is, would need kernels of its own.
        is_strided &= want is Want.PROPAGATED or (is_new and want is not Want.SAVED)
        is_shared = holder in taken and (want is not Want.SAVED or taken[holder] is not base)
        if holder.producer is None or is_strided or is_shared:
            tensor = fd._record_tensor(ops.COPY, tensor)
        elif want is not Want.SAVED:
            taken[holder] = base
        if want in (Want.PROPAGATED, Want.SAVED):
            return tensor
        tensor = fd.set(tensor)
        if isinstance(want, P):
            self._translation.constraints[tensor] = want, None
        elif isinstance(want, Distribution):
            self._layouts[tensor], tensor.pins_ops = want.layout, True
        else:
            self._whole.append(tensor)
        return tensor

    def _place(self) -> bool:
        """Writes the layouts that were asked for. Returns whether there is any mesh."""
        constraints = self._translation.constraints
        for tensor, (spec, mesh) in constraints.items():
            if mesh is not None:
                self._layouts[tensor] = layout_for(spec, mesh, tensor.extents)
        for tensor, layout in self._layouts.items():
            set_layout(tensor, layout)
        meshes = list(dict.fromkeys(layout.mesh for layout in self._layouts.values()))
        open_ended = {x: spec for x, (spec, mesh) in constraints.items() if mesh is None}
        if not meshes:
            if any(spec != P() for spec in open_ended.values()):
                raise ShardingError(
                    f"the call at {self._ports.source} asks for a sharding, but has no mesh; pass "
                    "a ShardedTensor, or give constrain a mesh"
                )
            return False
        # A value stays on the mesh that produced it.
        worked_out = (
            propagate_over_stages(self.fusion).tensors() if open_ended and meshes[1:] else []
        )
        found = {tensor.name: tensor.mesh for tensor in worked_out}
        for tensor, spec in open_ended.items():
            set_layout(
                tensor, layout_for(spec, found.get(tensor.name) or meshes[0], tensor.extents)
            )
        everyone = whole_job(meshes)
        for tensor in self._whole:
            set_layout(tensor, Layout.replicated(everyone, tensor.ndim))
        return True


def whole_job(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    """One of the meshes, if it has every rank."""
    size = Communicator.instance().size()
    return next((mesh for mesh in meshes if mesh.size >= size), sharding.DeviceMesh(range(size)))


def _returned(plan: GlobalPlan) -> list[tuple[TensorView, Layout]]:
    return [(tensor, layout_of(tensor)) for tensor in plan.propagated.returned()]


def _nothing(like: torch.Tensor | None) -> torch.Tensor | None:
    return None if like is None else like.new_empty((0,) * max(like.ndim, 1))
