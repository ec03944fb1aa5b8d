"""One call of a captured function: its inputs, its run, and its results and effects."""

from __future__ import annotations

import contextvars
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from shardfuse.frontend.pytorch.compiler.captured import Captured
from shardfuse.frontend.pytorch.compiler.program import Invocation
from shardfuse.frontend.pytorch.compiler.variant import Variant
from shardfuse.frontend.pytorch.graph.nodes import Value
from shardfuse.frontend.pytorch.graph.results import View
from shardfuse.frontend.pytorch.graph.trees import Builder, Flattener
from shardfuse.frontend.pytorch.placed import Placed, after_update, memory_of, placed
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.runtime.cuda.uploads import uploaded
from shardfuse.runtime.torch_private import tree_map

Tensors = Sequence[torch.Tensor]
# From autograd's node, what it saved and the results' gradients, to the inputs' gradients by place.
Backward = Callable[[Any, Tensors, Sequence[Placed | None]], dict[int, Placed]]


class Prepared:
    """What serves all calls with these sizes and numbers."""

    def __init__(self, captured: Captured, variant: Variant, numbers: list[float]) -> None:
        self.captured, self.variant, self.numbers = captured, variant, numbers
        self.held_numbers = captured.numbers
        self.invocation: Invocation = variant.forward.invocation(numbers)
        # For each leaf of the outcome: its place among the results, or how to make it from the
        # inputs and the results.
        self.fill = list(map(self._filler, variant.capture.outcome.leaves))
        self.messages = [(say, self._evaluated(x)) for say, x in variant.capture.messages]

    def serves(self, roots: Sequence[Any], tensors: Tensors) -> bool:
        captured = self.captured
        return (
            captured.is_current(roots)
            and captured.numbers == self.held_numbers
            and captured.broken_assumption(tensors) is None
        )

    def _filler(self, leaf: Any) -> int | Callable[[Tensors, Tensors], Any]:
        if isinstance(leaf, Value):
            return self.variant.results.index(leaf)
        if not isinstance(leaf, View):
            number = self._evaluated(leaf)
            return lambda inputs, results: number
        steps = [
            (node.op, *self._evaluated((node.arguments[1:], node.named)), place)
            for node, place in leaf.steps
        ]
        view = partial(_view, steps, leaf.grad_mode)
        if isinstance(base := leaf.base, int):
            return lambda inputs, results: view(inputs[base])
        place = self.variant.results.index(base)
        return lambda inputs, results: view(results[place])

    def _evaluated(self, tree: Any) -> Any:
        def number(leaf: Any) -> Any:
            if isinstance(leaf, torch.Size):
                return torch.Size(map(number, leaf))
            if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
                return self.variant.capture.symbols.compiled([leaf.node.expr])(*self.numbers)[0]
            return leaf

        return tree_map(number, tree, is_leaf=lambda x: type(x) is torch.Size)


@dataclass
class PreparedCall:
    prepared: Prepared
    arguments: Flattener
    tensors: list[torch.Tensor]  # one for each input of the capture
    objects: Sequence[Any]  # those of Python's state

    def hazard(self) -> str | None:
        """A capture takes its inputs to be dense and apart. Says where that would matter."""
        variant, tensors = self.prepared.variant, self.tensors
        capture = variant.capture
        if not all(tensors[place].is_contiguous() for place in capture.contiguous):
            return "reshapes a tensor that is not contiguous, and then updates or returns it"
        for name in capture.absent_attributes:
            if any(hasattr(x, name) for x in tensors[: capture.argument_count]):
                return f"reads the attribute {name} of a tensor argument"
        if written := [*variant.updated, *capture.overwritten]:
            memory = list(map(memory_of, tensors))
            counts = Counter(memory)
            if any(counts[memory[place]] > 1 for place in written):
                return "updates a tensor that shares its memory with another input"
        is_writing = capture.outcome.changed or capture.outcome.writes
        if is_writing and self.prepared.captured.holds_any_of(self.arguments.holders):
            return "changes an object that it both takes as an argument and finds by itself"
        return None

    def locals(self) -> list[torch.Tensor]:
        return locals_of(self.tensors, self.prepared.variant.capture.argument_count)

    def run(self) -> list[Placed]:
        variant, held = self.prepared.variant, self.locals()
        outputs = self._run_forward(held)
        if updated := [self.tensors[place] for place in variant.updated]:
            for tensor, place in zip(updated, variant.updated, strict=True):
                if tensor.device != held[place].device:
                    placed(tensor).local.detach().copy_(held[place])
            after_update(*updated)
        return outputs

    def _run_forward(self, held: list[torch.Tensor]) -> list[Placed]:
        return self.prepared.variant.forward.run(held, self.prepared.invocation)

    def backward(self, node: Any) -> Backward:
        """The node keeps it, so it holds neither the node nor the call's arguments."""
        prepared = self.prepared
        gradients = partial(prepared.variant.gradients, prepared.invocation, prepared.numbers)
        return lambda node, stashed, tangents: gradients(stashed, tangents)

    def explain(self) -> Plan:
        variant, invocation = self.prepared.variant, replace(self.prepared.invocation)
        given = None if variant.capture.breaks else self.locals()
        plan = variant.forward.explain(given, invocation)
        # As this rank, whichever thread asks for it.
        as_now, numbers = contextvars.copy_context().run, self.prepared.numbers
        backward = partial(as_now, variant.explain_backward, invocation, numbers)
        return replace(plan, _plan_backward=backward if variant.capture.backward else None)

    def check(self) -> None:
        self.prepared.variant.forward.check(self.locals(), self.prepared.invocation)

    def result(self, results: Tensors) -> Any:
        """Puts the function's result together, and changes what it would have changed."""
        variant, inputs = self.prepared.variant, self.tensors
        for place, value in variant.capture.overwritten.items():
            inputs[place].copy_(results[variant.results.index(value)])
        outcome, fill = variant.capture.outcome, self.prepared.fill
        leaves = (results[x] if isinstance(x, int) else x(inputs, results) for x in fill)
        builder = Builder(leaves, self.arguments.holders, self.objects)
        result = builder.build(outcome.returned)
        for number, contents in outcome.changed.items():
            builder.refill(builder.holders[number], contents)
        for write, values in outcome.writes:
            write.apply(self.objects, builder.build(values))
        for say, values in self.prepared.messages:
            say(*values)
        return result


def locals_of(inputs: Tensors, argument_count: int) -> list[torch.Tensor]:
    """What the function finds by itself goes to the GPU, if any input is there."""
    held, given = [placed(tensor).local for tensor in inputs], argument_count
    if given < len(held) and (gpu := next((x.device for x in held if x.is_cuda), None)):
        held[given:] = (x if x.is_cuda else uploaded(x, gpu) for x in held[given:])
    return held


def _view(steps: Sequence[Any], grad_mode: bool | None, tensor: torch.Tensor) -> torch.Tensor:
    if not steps:
        return tensor
    with torch.set_grad_enabled(torch.is_grad_enabled() if grad_mode is None else grad_mode):
        for op, arguments, named, place in steps:
            made = op(tensor, *arguments, **named)
            tensor = made[place] if isinstance(made, list | tuple) else made
    return tensor
