"""Records the backward of a captured function, and which results each part of it serves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import CheckpointFunction

from shardfuse.frontend.pytorch.capture.canonical import renumber
from shardfuse.frontend.pytorch.capture.checkpoints import Reentrant
from shardfuse.frontend.pytorch.capture.recording import Recording
from shardfuse.frontend.pytorch.graph.nodes import Node, Value
from shardfuse.frontend.pytorch.state.reach import Unrepeatable
from shardfuse.frontend.pytorch.torch_private import (
    count_hooks,
    disable_torch_function,
    function_of,
    hooks_of,
    next_sequence_number,
    sequence_number_of,
)

# A set of results is an int, with a bit for each in the order of `Backward.tangents`.
Results = int
Edge = tuple[Any, int]  # a node of autograd's graph, and one of its inputs


@dataclass
class Backward:
    nodes: Sequence[Node] = ()
    # For each result that has a gradient, the value that it arrives in.
    tangents: dict[Value, Value] = field(default_factory=dict)
    gradients: dict[Value, Value] = field(default_factory=dict)  # by input
    # For each result from which others were computed, those others.
    feeds: dict[Value, list[Value]] = field(default_factory=dict)
    # Why there is none. That only matters if it is asked for.
    failure: Exception | None = None
    # The results that each input's gradient, and each term of a sum of gradients, comes from.
    served: dict[Value, Results] = field(default_factory=dict)
    terms: dict[Value, Results] = field(default_factory=dict)

    def given_only(self, arriving: Collection[Value]) -> tuple[dict[Value, Value], list[Value]]:
        """The gradients that these tangents lead to, by input, and the terms that are then zero.

        To run the rest on zeros would not do: zero times an infinite derivative is NaN.
        """
        bits = {tangent: 1 << n for n, tangent in enumerate(self.tangents.values())}
        used = sum(bits[tangent] for tangent in arriving)
        gradients = {x: own for x, own in self.gradients.items() if self.served[x] & used}
        return gradients, [x for x, results in (bits | self.terms).items() if not results & used]


class Leaves(NamedTuple):
    """`fakes` stand in for inputs. A custom Function may have been handed the `real` ones."""

    fakes: Sequence[tuple[Value, torch.Tensor]]
    real: Sequence[tuple[Value, torch.Tensor]]


def record_backward(
    recording: Recording,
    leaves: Callable[[], Leaves],
    outputs: Mapping[Value, torch.Tensor],
    is_canonical: bool,
) -> Backward:
    """`leaves` gives those that have been met so far."""
    tangents = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in outputs.values()]
    backward = Backward((), dict(zip(outputs, map(recording.add_input, tangents), strict=True)))
    ends = [(x.grad_fn, x.output_nr) for x in outputs.values()]
    reach = _reach(ends)
    for n, (value, edge) in enumerate(zip(outputs, ends, strict=True)):
        if others := [y for m, y in enumerate(outputs) if m != n and reach[edge] >> m & 1]:
            backward.feeds[value] = others
    first, totals = len(recording.nodes), _Totals(recording, leaves, backward, is_canonical)
    _mark_terms(reach, recording, backward)
    try:
        with torch.autocast(tangents[0].device.type, enabled=False):
            totals.differentiate(reach, [*outputs.values()], tangents)
    except RuntimeError as error:
        backward.failure = error.with_traceback(None)
    else:
        backward.gradients = {x: recording.value(y) for x, y in totals.found.items()}
    backward.nodes = recording.nodes[first:]
    return backward


class _Totals:
    """Adds up each input's gradient, over the backward and those of its reentrant checkpoints."""

    def __init__(
        self,
        recording: Recording,
        leaves: Callable[[], Leaves],
        backward: Backward,
        is_canonical: bool,
    ) -> None:
        self.found: dict[Value, torch.Tensor] = {}
        self._recording, self._leaves, self._backward = recording, leaves, backward
        self._is_canonical = is_canonical

    def differentiate(
        self,
        reach: Mapping[Any, Results],
        outputs: Sequence[torch.Tensor],
        tangents: Sequence[torch.Tensor],
    ) -> dict[int, torch.Tensor | None]:
        """Returns the gradients of all the leaves, by their ids."""
        backward, starts = self._backward, _starts(reach, *self._leaves())
        if self._is_canonical:
            ends = (output.grad_fn for output in outputs if output.grad_fn)
            self._recording.renumber_lines(renumber(ends, reach))
        for node in (node for node in reach if function_of(node) is Reentrant):
            node.differentiate = partial(self._checkpoint, reach[node])
        # A checkpoint has weights of its own, so it runs even if no input lies beyond it.
        nodes = [node for _, node in starts]
        known = set(nodes)
        nodes += (node for node in reach if hasattr(node, "variable") and node not in known)
        edges = [GradientEdge(node, 0) for node in nodes]
        found = torch.autograd.grad(outputs, edges, tangents, allow_unused=True) if edges else ()
        for (value, node), gradient in zip(starts, found, strict=False):
            backward.served[value] = backward.served.get(value, 0) | reach[node]
            if gradient is not None:
                term = _term(gradient, reach[node], self._recording, backward)
                self.found[value] = self.found[value] + term if value in self.found else term
        return {id(node.variable): gradient for node, gradient in zip(nodes, found, strict=True)}

    def _checkpoint(
        self,
        results: Results,
        run_again: Callable[[], Sequence[tuple[torch.Tensor, torch.Tensor]]],
        arguments: Sequence[Any],
    ) -> list[torch.Tensor | None]:
        """The arguments' gradients. `run_again` gives each output with its tangent."""
        start = next_sequence_number()
        if not (pairs := run_again()):
            raise RuntimeError("no result of a reentrant checkpoint requires a gradient")
        outputs, tangents = zip(*pairs, strict=True)
        reach = _reach([get_gradient_edge(output)[:2] for output in outputs])
        nodes = [node for node in reach if hasattr(node, "next_functions")]
        if any(sequence_number_of(node) < start for node in nodes):
            raise Unrepeatable(
                "a reentrant checkpoint uses a computed tensor that requires a gradient, and is "
                "not among its arguments; pass it as one, or pass use_reentrant=False"
            )
        found = self.differentiate(dict.fromkeys(nodes, results), outputs, tangents)
        return [found.get(id(argument)) for argument in arguments]


def _reach(ends: Sequence[Edge]) -> dict[Any, Results]:
    """For each node of autograd's graph and each edge, the results whose gradients pass it."""
    reach: dict[Any, Results] = defaultdict(int)
    for n, end in enumerate(ends):
        edges = [end]
        for edge in edges:
            reach[edge] |= 1 << n
            if not reach[node := edge[0]] >> n & 1:
                reach[node] |= 1 << n
                edges += (onward for onward in node.next_functions if onward[0])
    return dict(reach)


def _starts(
    reach: Mapping[Any, Results],
    leaves: Sequence[tuple[Value, torch.Tensor]],
    real: Sequence[tuple[Value, torch.Tensor]],
) -> list[tuple[Value, Any]]:
    """The nodes that receive the inputs' gradients."""
    nodes = {id(node.variable): node for node in reach if hasattr(node, "variable")}
    if any(issubclass(function_of(node) or object, CheckpointFunction) for node in reach):
        raise Unrepeatable("the function applies CheckpointFunction itself; call checkpoint")
    with disable_torch_function():
        if any(
            x.grad_fn in reach or (id(x) in nodes and count_hooks(hooks_of(x))) for _, x in real
        ):
            raise Unrepeatable("a custom Function is given a tensor that has a hook or a history")
    return [(value, nodes[id(x)]) for value, x in (*leaves, *real) if id(x) in nodes]


def _mark_terms(reach: Mapping[Any, Results], recording: Recording, backward: Backward) -> None:
    """Wherever the gradients of some results flow into those of more, a hook notes the term."""

    def mark(results: Results, places: list[int], gradients: Sequence[Any], _: Any) -> Any:
        marked = list(gradients)
        for place in (place for place in places if marked[place] is not None):
            marked[place] = _term(marked[place], results, recording, backward)
        return tuple(marked)

    for node, results in reach.items():
        edges = enumerate(getattr(node, "next_functions", ()))
        if places := [n for n, (onward, _) in edges if onward and reach[onward] != results]:
            node.register_hook(partial(mark, results, places))


def _term(gradient: Any, results: Results, recording: Recording, backward: Backward) -> Any:
    marked = torch.ops.aten.alias(gradient)  # a value of its own
    backward.terms[recording.value(marked)] = results
    return marked
