"""Part of a capture, with its inputs and outputs placed, as one Fusion that can run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, cast

import torch

from shardfuse.frontend.checking import check_every_value
from shardfuse.frontend.pytorch.compiler.assembly import assemble
from shardfuse.frontend.pytorch.compiler.ports import Ports, Want
from shardfuse.frontend.pytorch.graph.nodes import Node
from shardfuse.frontend.pytorch.placed import Distribution, Placed
from shardfuse.frontend.pytorch.specs import P
from shardfuse.garbage import collector_paused
from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.transforms.repeats import written_out
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.execution.arguments import KnownSizes
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.multidevice.handoffs import Courier, Handoffs, Rehearsal
from shardfuse.runtime.torch_types import TORCH_DTYPES

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.graph.symbols import Extents, Numbers

# A result's global shape, its distribution, and whether this rank has a part of it.
Output = tuple[tuple[int, ...], Distribution | None, bool]


@dataclass(eq=False)
class Invocation:
    """What follows from one call's numbers, to be kept for the calls like it."""

    known: KnownSizes
    floats: list[Any]
    # Known after the first run.
    outputs: Sequence[Output] = ()
    plan: GlobalPlan | None = None


class Program:
    @collector_paused(sweeps=False)
    def __init__(
        self,
        nodes: Sequence[Node],
        ports: Ports,
        extents: Extents | None = None,
        numbers: Numbers = (),
    ) -> None:
        self._extents = extents
        self._ports = ports
        made = assemble(nodes, ports, extents, numbers)
        self._fusion, self._repeats, self._has_mesh = made.fusion, made.repeats, made.has_mesh
        self._inputs = made.fusion.inputs()
        self._floats = extents.symbols.compiled(list(made.floats)) if extents else None
        fetched = ((n, ports.fetched[x]) for n, x in enumerate(ports.inputs) if x in ports.fetched)
        stored = set(ports.fetched.values())
        in_terms = (place for place, tag in ports.delivered.items() if tag in stored)
        self.handoffs = Handoffs(tuple(fetched), tuple(ports.delivered.items()), tuple(in_terms))
        donated = tuple(n for n, value in enumerate(ports.inputs) if value in ports.donated)
        internal = tuple(n for n, (_, want) in enumerate(ports.outputs) if ports.is_internal(want))
        options = replace(
            ports.plan_options, handoffs=self.handoffs, donated=donated, internal=internal
        )
        self.executor = Executor(
            made.fusion, plan_options=options, order=ports.order, repeats=made.repeats
        )
        self._placeholders = {n: self._without_data(n, ()) for n, _ in self.handoffs.fetched}
        # The inputs that are not simply their local tensors.
        self._special = [
            (place, distribution)
            for place, distribution in enumerate(ports.inputs.values())
            if distribution is not None and (distribution.partial or not distribution.is_held())
            if place not in self._placeholders
        ]
        has_effects = len(made.fusion.returned()) > len(ports.outputs)
        self.takes_shards_as_is = not (self._special or self.handoffs or made.floats or has_effects)
        self._returned = lru_cache(maxsize=1)(_returned)

    @cached_property
    def fusion(self) -> Fusion:
        """With all its layers."""
        return written_out(self._fusion, self._repeats)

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
        tensor, rank = self._inputs[place], Communicator.instance().rank()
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


def _returned(plan: GlobalPlan) -> list[tuple[TensorView, Layout]]:
    return [(tensor, layout_of(tensor)) for tensor in plan.returned]


def _nothing(like: torch.Tensor | None) -> torch.Tensor | None:
    return None if like is None else like.new_empty((0,) * max(like.ndim, 1))
