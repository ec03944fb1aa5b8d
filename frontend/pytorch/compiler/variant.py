"""A capture's forward and backward programs, for one way in which its sizes divide."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from shardfuse.cache import Cache
from shardfuse.frontend.pytorch.compiler.casts import before_widening, with_single_casts
from shardfuse.frontend.pytorch.compiler.ports import Ports, Want
from shardfuse.frontend.pytorch.compiler.program import Invocation, Program
from shardfuse.frontend.pytorch.graph.nodes import (
    CaptureError,
    Node,
    Value,
    needed,
    operands_of,
    rematerialize,
    worth_saving,
)
from shardfuse.frontend.pytorch.placed import Distribution, Placed
from shardfuse.frontend.pytorch.specs import P
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.handoffs import Courier, Rehearsal, Tag
from shardfuse.multidevice.plan_options import PlanOptions

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.capture.backward import Backward
    from shardfuse.frontend.pytorch.capture.capture import Capture
    from shardfuse.frontend.pytorch.graph.symbols import Extents, Numbers

Arriving = dict[Value, Distribution | None]  # by tangent
# A backward's nodes and ports, and the inputs whose gradients are its outputs.
Draft = tuple[list[Node], Ports, list[Value]]
MAX_BACKWARDS = 64


@dataclass(frozen=True)
class Handed:
    """The inputs that are fetched from a Courier, and those whose gradients are delivered to it.

    A tag is an input's place, and the type in which it is wanted.
    """

    fetched: Collection[Value] = ()
    delivered: Collection[Value] = ()


class Variant:
    """The forward returns the `results`, then the values that are `saved` for the backward.

    With microbatches, one's backward must run before the last one's forward. So if the function
    has a loss, the forward also returns that loss' gradients, and the backward only scales them.
    It delivers those of fetched inputs at once, and their Courier is left to scale them.
    """

    def __init__(
        self,
        capture: Capture,
        distributions: Sequence[Distribution | None],
        results: dict[Value, Want | P | Distribution],
        extents: Extents,
        numbers: Numbers,
        plan_options: PlanOptions,
        handed: Handed | None = None,
    ) -> None:
        capture, self._casts = with_single_casts(capture)
        self.capture, self.results, self._extents = capture, list(results), extents
        self._inputs = dict(zip(capture.inputs, distributions, strict=True))
        self._plan_options = plan_options
        self._places = {value: place for place, value in enumerate(capture.inputs)}
        self._handed = handed = handed or Handed()
        self.handed_places = [self._places[value] for value in handed.delivered]
        # The Courier makes the casts of what it fetches, so they are inputs too, the last ones.
        casts = {cast: x for cast, x in self._casts.items() if x in handed.fetched}
        self._fetched_casts = {cast: self._inputs[x] for cast, x in casts.items()}
        fetched = {x: x for x in handed.fetched} | casts
        self._tags = {value: (self._places[x], value.dtype) for value, x in fetched.items()}
        self._nodes = [node for node in capture.nodes if node.results[0] not in casts]
        self.updated = [n for n, value in enumerate(capture.inputs) if value in capture.updates]
        self.saved: list[Value] = []
        # The places of the inputs that the backward reads again.
        self.kept: list[int] = []
        backward, nodes, filled = capture.backward, self._nodes, {}
        # By a result's place, those of the results that it was computed from; and all of those.
        self.feeding: dict[int, list[int]] = defaultdict(list)
        self.fed_from = [self.results.index(x) for x in backward.feeds] if backward else []
        for place in self.fed_from:
            for later in backward.feeds[self.results[place]] if backward else ():
                self.feeding[self.results.index(later)].append(place)
        self._loss = _loss_of(backward) if backward and plan_options.microbatches > 1 else None
        self._early: dict[Value, Value] = {}  # the loss' gradients, by input
        if backward is not None and self._loss is not None:
            self._early, zeros = backward.given_only([self._loss])
            nodes, filled = [*nodes, *backward.nodes], dict.fromkeys(zeros, 0) | {self._loss: 1}
        self.delivered_early = [x for x in self._early if x in handed.fetched]
        delivered = {x: self._early.pop(x) for x in self.delivered_early}
        if backward is not None and (delivered or list(backward.tangents.values()) != [self._loss]):
            self._choose_saved(backward)
        early = self._early | delivered
        outputs = [
            *results.items(),
            *((value, Want.SAVED) for value in self.saved),
            *((gradient, _for_gradient(self._inputs[x])) for x, gradient in early.items()),
        ]
        ports = Ports(
            self._inputs | self._fetched_casts,
            outputs,
            capture.updates,
            capture.source,
            filled,
            plan_options,
            capture.data,
            capture.carried,
            casts={cast: x for cast, x in self._casts.items() if cast not in casts},
            fetched=self._tags,
            delivered=self._deliveries(self.delivered_early, len(outputs) - len(delivered)),
            order=capture.order,
        )
        self.forward = Program(nodes, ports, extents, numbers)
        self._backwards: Cache[Hashable, tuple[Program, list[int]]] = Cache(MAX_BACKWARDS)

    def _choose_saved(self, backward: Backward) -> None:
        capture = self.capture
        changed = [*capture.updates, *(capture.inputs[place] for place in capture.overwritten)]
        unchanged = {*capture.inputs, *self._fetched_casts}.difference(changed)
        steps = needed(backward.nodes, backward.gradients.values(), ())
        if self._loss is None:
            saved = worth_saving(self._nodes, operands_of(steps), unchanged, self._casts)
        else:  # another result seldom has a gradient, and then the forward runs again
            saved = [x for node in capture.nodes if node.is_random for x in node.results if x]
        given = {*saved, *backward.tangents.values()}
        steps = needed([*self._nodes, *steps], backward.gradients.values(), given)
        read = set(operands_of(steps))
        # A weight whose cast is fetched again must not have changed either.
        read.update(self._casts[cast] for cast in read.intersection(self._fetched_casts))
        self.saved = [value for value in (*saved, *changed) if value in read]
        read &= unchanged
        self.kept = [n for n, value in enumerate(capture.inputs) if value in read]

    def gradients(
        self,
        call: Invocation,
        numbers: Numbers,
        stashed: Sequence[torch.Tensor],
        tangents: Sequence[Placed | None],
        courier: Courier | None = None,
        may_scale: bool = True,
    ) -> dict[int, Placed]:
        """By input. `stashed` has the kept inputs, then the forward's outputs after the results.

        The latter are emptied. Unless it `may_scale`, the forward's gradients go unused.
        """
        backward = self.capture.backward
        assert backward is not None
        pairs = zip(self.results, tangents, strict=True)
        arriving = {backward.tangents[y]: tangent for y, tangent in pairs if tangent is not None}
        only_scales = may_scale and list(arriving) == [self._loss]
        if not arriving:
            if courier is not None:
                courier.begin(())
                courier.end()
            return {}
        where = {value: tangent.distribution for value, tangent in arriving.items()}
        count = len(self.kept) + len(self.saved)
        if (key := (call.plan, only_scales, *where.items())) not in self._backwards:
            self._backwards.put(key, self._program_for(call, numbers, where, only_scales))
        program, places = self._backwards[key]
        given = [*(stashed[count:] if only_scales else stashed[:count])]
        given += [tangent.local for tangent in arriving.values()]
        found = zip(places, program.run(given, program.invocation(numbers), courier), strict=True)
        return {place: gradient for place, gradient in found if gradient.local is not None}

    def scale_of(self, tangents: Sequence[Placed | None]) -> float | None:
        """The loss' gradient, if no other result has one."""
        assert self.capture.backward is not None
        pairs = zip(self.results, tangents, strict=True)
        arriving = {self.capture.backward.tangents[y]: x for y, x in pairs if x is not None}
        only = [x.local for value, x in arriving.items() if value is self._loss]
        return float(only[0]) if only and len(arriving) == 1 else None

    def explain_backward(
        self, call: Invocation, numbers: Numbers, courier: Rehearsal | None = None
    ) -> Plan:
        """From the loss, if one result is a number, and else from all. `call` has its plan."""
        backward = self.capture.backward
        assert backward is not None
        loss, results = _loss_of(backward), zip(self.results, call.outputs, strict=False)
        arriving = {
            tangent: where
            for result, (_, where, _) in results
            if (tangent := backward.tangents.get(result)) and loss in (None, tangent)
        }
        only_scales = list(arriving) == [self._loss]
        program, _ = self._program_for(call, numbers, arriving, only_scales)
        plan = program.explain(None, program.invocation(numbers), courier)
        return plan._with(first_taken=len(self.results) + len(self.saved) * only_scales)

    def _program_for(
        self, call: Invocation, numbers: Numbers, arriving: Arriving, only_scales: bool
    ) -> tuple[Program, list[int]]:
        """Also returns the places of the inputs whose gradients it makes."""
        make = self._scaling if only_scales else partial(self._backward, call)
        nodes, ports, differentiated = make(arriving)
        ports = replace(ports, delivered=self._deliveries(differentiated), is_backward=True)
        places = [self._places[value] for value in differentiated]
        return Program(nodes, ports, self._extents, numbers), places

    def _deliveries(self, differentiated: Sequence[Value], first: int = 0) -> Mapping[int, Tag]:
        numbered, delivered = enumerate(differentiated, first), self._handed.delivered
        return {n: (self._places[x], x.dtype) for n, x in numbered if x in delivered}

    def _scaling(self, arriving: Arriving) -> Draft:
        source, nodes, inputs, outputs = f"{self.capture.source} (backward)", [], {}, []
        for x, gradient in self._early.items():
            own, scaled = (Value(gradient.shape, gradient.dtype) for _ in range(2))
            nodes.append(Node(torch.ops.aten.mul.Tensor, (own, self._loss), {}, (scaled,), source))
            outputs.append((scaled, _for_gradient(where := self._inputs[x])))
            inputs[own] = where and Distribution.of(where.layout)
        ports = Ports(inputs | arriving, outputs, {}, source, donated=inputs)
        return nodes, ports, list(self._early)

    def _backward(self, call: Invocation, arriving: Arriving) -> Draft:
        capture, backward = self.capture, self.capture.backward
        assert backward is not None
        if backward.failure is not None:
            raise CaptureError(
                f"the function called at {capture.source} has no backward: {backward.failure}"
            ) from backward.failure
        inputs = {capture.inputs[n]: self._inputs[capture.inputs[n]] for n in self.kept}
        made = self.forward.distributions(call)[len(self.results) :]
        for value, where in zip(self.saved, made, strict=False):
            inputs[value] = where
            stored = self._inputs[self._casts[value]] if value in self._casts else None
            if stored is not None and stored.in_use != stored.layout:
                inputs[value] = stored
        found, absent = backward.given_only(arriving)
        # The Courier widens a gradient as it scales it, in one pass.
        makers = {y: node for node in backward.nodes for y in node.results if y}
        delivered = found.keys() & self._handed.delivered
        found |= {x: before_widening(found[x], makers, absent) for x in delivered}
        outputs = [(gradient, _for_gradient(self._inputs[x])) for x, gradient in found.items()]
        zeros = dict.fromkeys(absent, 0)
        data = [*arriving, *(value for value in capture.data if value in inputs)]
        source = f"{capture.source} (backward)"
        activations = {*self.saved, *arriving, *capture.carried}.difference(self._casts)
        inputs |= arriving | self._fetched_casts
        options, tags = self._plan_options, self._tags
        ports = Ports(inputs, outputs, {}, source, zeros, options, data, activations, fetched=tags)
        steps = needed(backward.nodes, found.values(), zeros)
        nodes = rematerialize(steps, self._nodes, inputs)
        return nodes, replace(ports, donated=set(self.saved)), list(found)


def _loss_of(backward: Backward) -> Value | None:
    """The tangent of the one result that is a number."""
    numbers = [tangent for tangent in backward.tangents.values() if not tangent.shape]
    return numbers[0] if len(numbers) == 1 and backward.failure is None else None


def _for_gradient(distribution: Distribution | None) -> Distribution | Want:
    if distribution is None:
        return Want.WHOLE
    return Distribution.of(distribution.layout, distribution.in_use)
