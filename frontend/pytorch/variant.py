"""A capture's forward and backward programs, for one way in which its sizes divide."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import torch

from shardfuse.frontend.pytorch.placed import Distribution, Placed
from shardfuse.frontend.pytorch.program import Invocation, Ports, Program, Want
from shardfuse.frontend.pytorch.specs import P
from shardfuse.frontend.pytorch.trace import CaptureError, Value, needed, saved_for_backward
from shardfuse.ir.layout import layout_of

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.capture import Capture
    from shardfuse.frontend.pytorch.symbols import Extents, Numbers


class Variant:
    """The forward returns the `results`, then the values that are `saved` for the backward."""

    def __init__(
        self,
        capture: Capture,
        distributions: Sequence[Distribution | None],
        results: dict[Value, Want | P],
        extents: Extents,
        numbers: Numbers,
    ) -> None:
        self.capture, self.results, self._extents = capture, list(results), extents
        self._inputs = dict(zip(capture.inputs, distributions, strict=True))
        self.saved: list[Value] = []
        # The places of the inputs that the backward reads again.
        self.kept: list[int] = []
        if (backward := capture.backward) is not None:
            lasting = {value for value in capture.inputs if value not in capture.updates}
            steps = needed(backward.nodes, backward.gradients.values(), ())
            self.saved = saved_for_backward(capture.nodes, steps, lasting)
            given = {*self.saved, *backward.tangents.values()}
            steps = needed([*capture.nodes, *steps], backward.gradients.values(), given)
            read = {value for node in steps for value in node.operands}
            self.saved = [value for value in (*self.saved, *capture.updates) if value in read]
            self.kept = [n for n, value in enumerate(capture.inputs) if value in read & lasting]
        outputs = [*results.items(), *((value, Want.SAVED) for value in self.saved)]
        ports = Ports(self._inputs, outputs, capture.updates, capture.source)
        self.forward = Program(capture.nodes, ports, extents, numbers)
        self._backwards: dict[Hashable, tuple[Program, list[int]]] = {}

    def gradients(
        self,
        call: Invocation,
        numbers: Numbers,
        stashed: Sequence[torch.Tensor],
        tangents: Sequence[Placed | None],
    ) -> dict[int, Placed]:
        """By input. `stashed` has the kept inputs, then the saved values. A tangent may be None."""
        key = (call.plan, *(tangent and (tangent.distribution,) for tangent in tangents))
        if key not in self._backwards:
            self._backwards[key] = self._backward(call, numbers, tangents)
        program, places = self._backwards[key]
        given = [*stashed, *(tangent.local for tangent in tangents if tangent is not None)]
        return dict(zip(places, program.run(given, program.invocation(numbers)), strict=True))

    def _backward(
        self, call: Invocation, numbers: Numbers, tangents: Sequence[Placed | None]
    ) -> tuple[Program, list[int]]:
        capture, backward = self.capture, self.capture.backward
        assert backward is not None and call.plan is not None
        if backward.failure is not None:
            raise CaptureError(
                f"the function called at {capture.source} has no backward: {backward.failure}"
            ) from backward.failure
        inputs = {capture.inputs[n]: self._inputs[capture.inputs[n]] for n in self.kept}
        first = len(self.results)
        made = zip(call.plan.propagated.returned()[first:], call.outputs[first:], strict=True)
        for value, (tensor, (_, where, _)) in zip(self.saved, made, strict=True):
            # In symbols, so that one program serves every size that the forward's plan does.
            inputs[value] = where and Distribution.of(layout_of(tensor))
        arriving = {
            backward.tangents[result]: tangent.distribution
            for result, tangent in zip(self.results, tangents, strict=True)
            if tangent is not None
        }
        reached: set[Value | None] = set(arriving)
        for node in backward.nodes:
            reached.update(() if reached.isdisjoint(node.operands) else node.results)
        found = {x: gradient for x, gradient in backward.gradients.items() if gradient in reached}
        outputs = [(gradient, _for_gradient(self._inputs[x])) for x, gradient in found.items()]
        zeros = [tangent for tangent in backward.tangents.values() if tangent not in arriving]
        ports = Ports(inputs | arriving, outputs, {}, f"{capture.source} (backward)", zeros)
        program = Program([*capture.nodes, *backward.nodes], ports, self._extents, numbers)
        return program, list(map(capture.inputs.index, found))


def _for_gradient(distribution: Distribution | None) -> Distribution | Want:
    if distribution is None:
        return Want.WHOLE
    return Distribution.of(distribution.layout, distribution.in_use)
