"""Records the backward of a captured function, and which results each part of it serves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from shardfuse.frontend.pytorch.capture.recording import Recording
from shardfuse.frontend.pytorch.graph.nodes import CaptureError, Node, Value
from shardfuse.frontend.pytorch.torch_private import count_hooks, disable_torch_function, hooks_of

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


def record_backward(
    recording: Recording,
    leaves: Sequence[tuple[Value, torch.Tensor]],
    real: Sequence[tuple[Value, torch.Tensor]],
    outputs: Mapping[Value, torch.Tensor],
) -> Backward:
    """`leaves` stand in for inputs. A custom Function may have been handed the `real` ones."""
    tangents = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in outputs.values()]
    backward = Backward((), dict(zip(outputs, map(recording.add_input, tangents), strict=True)))
    ends = [(x.grad_fn, x.output_nr) for x in outputs.values()]
    reach = _reach(ends)
    for n, (value, edge) in enumerate(zip(outputs, ends, strict=True)):
        if others := [y for m, y in enumerate(outputs) if m != n and reach[edge] >> m & 1]:
            backward.feeds[value] = others
    starts = _starts(reach, leaves, real)
    for value, node in starts:
        backward.served[value] = backward.served.get(value, 0) | reach[node]
    if not starts:
        return backward
    first = len(recording.nodes)
    _mark_terms(reach, recording, backward)
    try:
        with torch.autocast(tangents[0].device.type, enabled=False):
            edges = [GradientEdge(node, 0) for _, node in starts]
            found = torch.autograd.grad([*outputs.values()], edges, tangents, allow_unused=True)
    except RuntimeError as error:
        backward.failure = error.with_traceback(None)
        return backward
    totals: dict[Value, torch.Tensor] = {}
    for (value, _), gradient in zip(starts, found, strict=True):
        if gradient is not None:
            totals[value] = totals[value] + gradient if value in totals else gradient
    backward.gradients = {x: recording.value(total.detach()) for x, total in totals.items()}
    backward.nodes = recording.nodes[first:]
    return backward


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
    if any(type(node).__name__ == "CheckpointFunctionBackward" for node in reach):
        raise CaptureError("the function has a checkpoint with use_reentrant=True")
    with disable_torch_function():
        if any(
            x.grad_fn in reach or (id(x) in nodes and count_hooks(hooks_of(x))) for _, x in real
        ):
            raise CaptureError("a custom Function is given a tensor that has a hook or a history")
    return [(value, nodes[id(x)]) for value, x in (*leaves, *real) if id(x) in nodes]


def _mark_terms(reach: Mapping[Any, Results], recording: Recording, backward: Backward) -> None:
    """Wherever the gradients of some results flow into those of more, a hook notes the term."""

    def mark(results: Results, places: list[int], gradients: Sequence[Any], _: Any) -> Any:
        marked = list(gradients)
        for place in (place for place in places if marked[place] is not None):
            marked[place] = torch.ops.aten.alias(marked[place])  # a value of its own
            backward.terms[recording.value(marked[place])] = results
        return tuple(marked)

    for node, results in reach.items():
        edges = enumerate(getattr(node, "next_functions", ()))
        if places := [n for n, (onward, _) in edges if onward and reach[onward] != results]:
            node.register_hook(partial(mark, results, places))
