"""A captured call of a data-parallel model, as one replica makes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import torch

from shardfuse.frontend.checking import check_every_value
from shardfuse.frontend.pytorch.compiler.call import Backward, PreparedCall
from shardfuse.frontend.pytorch.compiler.function import Function
from shardfuse.frontend.pytorch.compiler.ports import Want
from shardfuse.frontend.pytorch.compiler.variant import Handed, Variant
from shardfuse.frontend.pytorch.data_parallel.model import Model, State
from shardfuse.frontend.pytorch.data_parallel.rehearsal import PlayedTraffic, RehearsedTraffic
from shardfuse.frontend.pytorch.data_parallel.replica import with_data_parallel
from shardfuse.frontend.pytorch.data_parallel.traffic import (
    Pass,
    Traffic,
    Wanted,
)
from shardfuse.frontend.pytorch.graph.nodes import CaptureError, Node
from shardfuse.frontend.pytorch.placed import Distribution, Placed, distribution_of, placed
from shardfuse.frontend.pytorch.tensor.replicas import is_stored
from shardfuse.frontend.pytorch.tensor.sharded_tensor import wrap
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.launch.job import Job
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.diagnostics.playback import PlayedCourier, Player, ReplicaOf
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.multidevice.plan_options import PlanOptions

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.capture.capture import Capture
    from shardfuse.frontend.pytorch.graph.symbols import Extents, Numbers

_FOREIGN = "uses a ShardedTensor that is not one of the data-parallel module's own"


class ReplicaFunction(Function):
    """Its programs know only the replica's ranks, and give whole results."""

    def __init__(self, function: Callable[..., Any], options: PlanOptions, model: Model) -> None:
        super().__init__(function, None, options)
        self._replica, first = model.replica, model.meshes[0]
        self._axis_names = list(map(first.axis_name, first.data_parallel))

    def _variant(
        self,
        capture: Capture,
        distributions: Sequence[Distribution | None],
        whole: bool,
        extents: Extents,
        numbers: Numbers,
    ) -> Variant:
        replica, pairs = self._replica, zip(capture.inputs, distributions, strict=True)
        sharded = {value: where for value, where in pairs if where is not None}
        if not all(map(replica.fits, {id(x.mesh): x.mesh for x in sharded.values()}.values())):
            raise CaptureError(f"the function {_FOREIGN}")
        if any(distributions[place] for place in capture.overwritten):
            raise CaptureError("the function writes a result that has a gradient into a buffer")
        in_replica = cache(replica.distribution)
        own = [in_replica(sharded[x], x.shape) if x in sharded else None for x in capture.inputs]
        results = dict.fromkeys(self._wants(capture, own, whole), Want.WHOLE)
        handed = Handed({x for x, where in sharded.items() if is_stored(where.layout)}, sharded)
        capture = replace(capture, nodes=self._on_own_meshes(capture.nodes))
        if backward := capture.backward:
            capture.backward = replace(backward, nodes=self._on_own_meshes(backward.nodes))
        with replica.communicator.as_instance():
            return Variant(
                capture, own, dict(results), extents, numbers, self._plan_options, handed
            )

    def _on_own_meshes(self, nodes: Sequence[Node]) -> list[Node]:
        def own(mesh: DeviceMesh | None) -> DeviceMesh | None:
            marked = mesh and with_data_parallel(mesh, self._axis_names)
            if marked and not self._replica.fits(marked):
                raise CaptureError(
                    f"the function places a value on {mesh}, which has other replicas"
                )
            return marked and self._replica.mesh(marked)

        return [
            replace(x, arguments=(*x.arguments[:2], own(x.arguments[2])))
            if x.op == "constrain"
            else x
            for x in nodes
        ]


@dataclass
class ReplicaCall(PreparedCall):
    model: Model
    read_state: Callable[[], State]
    has_stored: bool

    def __post_init__(self) -> None:
        self._casts: dict[Wanted, torch.Tensor] = {}
        # By name, this rank's shards of the loss' gradients, if the forward has averaged them.
        self._early: dict[str, torch.Tensor] = {}

    @cached_property
    def _state(self) -> State:
        """Walking a large module takes as long as decoding a token, which has no need of it."""
        variant = self.prepared.variant
        is_needed = self.has_stored or variant.updated or variant.capture.backward
        return self.read_state() if is_needed or variant.forward.handoffs else {}

    @cached_property
    def _names(self) -> dict[int, str]:
        """Of the sharded inputs, by place. It is empty for one that is not the module's."""
        names = {id(tensor): name for name, tensor in self._state.items()}
        sharded = self.prepared.variant.handed_places if self._state else ()
        return {place: names.get(id(self.tensors[place]), "") for place in sharded}

    def hazard(self) -> str | None:
        return super().hazard() or (None if all(self._names.values()) else _FOREIGN)

    def explain(self) -> Plan:
        variant, invocation = self.prepared.variant, replace(self.prepared.invocation)
        model, state, name_of, numbers = (
            self.model,
            self._state,
            self._namer(),
            self.prepared.numbers,
        )
        forward, scope = self._forward_pass({}), model.replica.communicator.as_instance
        own_rank, traffic = model.replica.job.rank(), RehearsedTraffic(forward)
        with scope():
            plan = variant.forward.explain(self.locals(), invocation, traffic)

        def plan_backward() -> Plan:
            with model.replica.job.as_instance():
                of = replace(model.backward(state, name_of, syncs), casts=forward.casts)
                traffic = RehearsedTraffic(of)
            with scope():
                backward = variant.explain_backward(invocation, numbers, traffic)
            return replace(backward, rank=own_rank)._with(replica=played(is_backward=True))

        def played(is_backward: bool) -> ReplicaOf:
            couriers = partial(self._played_couriers, syncs, is_backward)
            return ReplicaOf(model.replica.ranks, model.replica.job.size(), couriers)

        syncs, has_backward = model.syncs, variant.capture.backward is not None
        plan = replace(plan, rank=own_rank, _plan_backward=plan_backward if has_backward else None)
        return plan._with(replica=played(is_backward=False))

    def _played_couriers(
        self, syncs: bool, is_backward: bool, rank: int, player: Player
    ) -> list[PlayedCourier]:
        """Those of any rank of the job, from this pass on."""
        real, variant = self.model, self.prepared.variant
        job = DryRun(Job("dry run", rank, real.replica.job.size(), 0, 1), print, player.cluster)
        with job.as_instance():
            model, state = Model(real.meshes, real.name, real.gradient_dtype), {}
            for name, tensor in self._state.items():
                if (where := distribution_of(tensor)) is not None:
                    local = torch.empty(where.local_shape(tensor.shape), device="meta")
                    state[name] = wrap(Placed(local.to(tensor.dtype), tensor.shape, where))
            forward = self._forward_pass({}, model, state)
            backward = replace(model.backward(state, self._namer(), syncs), casts=forward.casts)
            fetched = {
                self._names[tag[0]] for _, tag in cast(Any, variant.forward.handoffs.fetched)
            }
            player.hold(sum(state[name].local.nbytes for name in fetched))
            return [PlayedTraffic(of, player) for of in (forward, backward)[is_backward:]]

    def check(self) -> None:
        program, invocation = self.prepared.variant.forward, self.prepared.invocation
        traffic = Traffic(replace(self._forward_pass({}), updated=()))
        with self.model.replica.communicator.as_instance():
            inputs = program.inputs(self.locals(), invocation)
            program.executor.agree(inputs, invocation.known)
            fetched = program.handoffs.fetched
            traffic.begin([(True, tag) for _, tag in fetched if self._holds(tag)])
            for place, tag in fetched:
                if self._holds(tag):
                    inputs[place] = traffic.fetch(tag)
                else:
                    device = self.tensors[cast(Any, tag)[0]].device
                    inputs[place] = torch.zeros_like(inputs[place], device=device)
            traffic.end()
            check_every_value(program.fusion, inputs, invocation.known)

    def backward(self, node: Any) -> Backward:
        model, state, names, casts = self.model, self._state, self._names, self._casts
        prepared, name_of, early = self.prepared, self._namer(), self._early
        model.expect_backward(node)
        places = {name: place for place, name in names.items() if state[name].requires_grad}

        def gradients(
            node: Any, stashed: Sequence[torch.Tensor], tangents: Sequence[Placed | None]
        ) -> dict[int, Placed]:
            found: dict[int, Placed] = {}

            def differentiate(traffic: Traffic) -> None:
                variant = prepared.variant
                scale = variant.scale_of(tangents) if early else None
                # A mean cannot be scaled for each replica, so then the forward runs again.
                may_scale = model.is_scaled_alike(scale) if early else not variant.delivered_early
                while early:
                    name, average = early.popitem()
                    if may_scale and scale is not None:
                        traffic.averages[name] = average if scale == 1 else average.mul_(scale)
                with model.replica.communicator.as_instance():
                    given = prepared.invocation, prepared.numbers, stashed, tangents
                    found.update(variant.gradients(*given, traffic, may_scale))

            if isinstance(model.replica.job, DryRun):
                return {n: placed(torch.empty_like(state[name])) for name, n in places.items()}
            averaged = model.gradients(node, state, name_of, casts, places, differentiate)
            return found | {places[name]: gradient for name, gradient in averaged.items()}

        return gradients

    def _run_forward(self, held: list[torch.Tensor]) -> list[Placed]:
        program, replica = self.prepared.variant.forward, self.model.replica
        traffic = None
        if isinstance(replica.job, DryRun):
            self._show(replica.job)
        elif (of := self._forward_pass(self._casts)).meet is not None:
            traffic = Traffic(of)
        try:
            with replica.communicator.as_instance():
                outputs = program.run(held, self.prepared.invocation, traffic)
        except Exception:
            if traffic is not None:
                traffic.abandon()
            raise
        self._early.update(traffic.averages if traffic else ())
        return outputs[: len(outputs) - len(self.prepared.variant.delivered_early)]

    def _show(self, job: DryRun) -> None:
        variant, explain = self.prepared.variant, cache(self.explain)
        if variant.forward.handoffs:
            job.show_once(variant.forward, explain)
        if variant.capture.backward is not None:
            job.show_once(variant, lambda: explain().backward or explain())

    def _forward_pass(
        self,
        casts: dict[Wanted, torch.Tensor],
        model: Model | None = None,
        state: State | None = None,
    ) -> Pass:
        variant, names = self.prepared.variant, self._names
        updated = [names[place] for place in variant.updated if place in names]
        of = (model or self.model).forward(state or self._state, self._namer(), updated)
        return replace(of, casts=casts, keeps_casts=variant.capture.backward is not None)

    def _namer(self) -> Callable[[Any], str]:
        names = self._names
        return lambda tag: names[tag[0]]

    def _holds(self, tag: Any) -> bool:
        where = placed(self.tensors[tag[0]]).distribution
        return where is not None and self.model.replica.job.rank() in where.mesh
