"""Calls the function on stand-ins, and describes what it returned and what it changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from shardfuse.frontend.pytorch.capture.aliases import Contents
from shardfuse.frontend.pytorch.capture.following import FollowedRecording
from shardfuse.frontend.pytorch.graph.nodes import CaptureError, Value
from shardfuse.frontend.pytorch.graph.results import Outcome, View
from shardfuse.frontend.pytorch.graph.trees import Flattener, Structure
from shardfuse.frontend.pytorch.state.access import ATOMS
from shardfuse.frontend.pytorch.state.snapshot import Snapshot
from shardfuse.frontend.pytorch.torch_private import hooks_of


def outcome_of(
    call: Callable[[], Any], holders: Sequence[Any], inner_holders: set[int], snapshot: Snapshot
) -> Outcome:
    """`holders` are the lists, dicts and objects among the arguments. Its leaves are stand-ins."""

    def contents(holder: object) -> tuple[Structure, list[Any]]:
        flattener = Flattener(holders)
        return flattener.contents(holder), [*flattener.leaves, *flattener.opaque]

    before = list(map(contents, holders))
    result, writes = call(), list(snapshot.writes())
    (left := Flattener(holders, snapshot.numbers)).flatten((result, [x for _, x in writes]))
    for made in left.opaque:
        if _is_constant_function(made, snapshot):
            snapshot.pin(made, made.__name__)
    held = {key: n for key, n in snapshot.numbers.items() if type(snapshot.objects[n]) is not float}
    flattener = Flattener(holders, held)
    outcome = Outcome(flattener.flatten(result), {}, [], flattener.leaves, flattener.inner)
    for number, (holder, (old, old_items)) in enumerate(zip(holders, before, strict=True)):
        new, new_items = contents(holder)
        if new != old or list(map(id, new_items)) != list(map(id, old_items)):
            if not new.can_refill:
                raise CaptureError(f"the function changes a {type(holder).__name__} argument")
            first = len(outcome.leaves)
            outcome.changed[number] = flattener.contents(holder)
            if number in inner_holders:
                outcome.inner.update(range(first, len(outcome.leaves)))
    first = len(outcome.leaves)
    outcome.writes = [(x, flattener.flatten(tuple(values))) for x, values in writes]
    outcome.inner.update(range(first, len(outcome.leaves)))
    if flattener.opaque:
        kind = type(flattener.opaque[0]).__name__
        raise CaptureError(f"the function makes a {kind} that outlives the call")
    return outcome


def _is_constant_function(made: Any, snapshot: Snapshot) -> bool:
    """Whether it holds nothing that the call made, as a hook that is installed lazily does not."""
    if type(made) is not FunctionType:
        return False
    held = [*(cell.cell_contents for cell in made.__closure__ or ()), *(made.__defaults__ or ())]
    return all(
        isinstance(x, ATOMS) or id(x) in snapshot.numbers or _is_constant_function(x, snapshot)
        for x in held
        if x is not made
    )


class Results:
    """Turns an Outcome's stand-ins into Values, and into Views where they share memory."""

    def __init__(self, recording: FollowedRecording, inputs: Sequence[torch.Tensor]) -> None:
        self._recording, self._inputs = recording, inputs
        self._places = {recording.contents(x).root: place for place, x in enumerate(inputs)}
        # For each Value that the program returns, its stand-in.
        self.computed: dict[Value, torch.Tensor] = {}

    def value_of(self, tensor: torch.Tensor) -> Value:
        """One of its own, as two results may be equal and have different gradients."""
        self.computed[value := self._recording.value(tensor.detach())] = tensor
        return value

    def describe(self, outcome: Outcome, keeps_views: bool) -> None:
        groups: dict[Any, dict[int, torch.Tensor]] = defaultdict(dict)
        for place, leaf in enumerate(outcome.leaves):
            if isinstance(leaf, torch.Tensor):
                tensor = self._recording.fake(leaf)
                root = self._recording.contents(tensor).root
                is_shared = keeps_views or any(tensor is x for x in self._inputs)
                groups[root if is_shared else place][place] = tensor
        for members in groups.values():
            for place, leaf in self._described(members, keeps_views).items():
                outcome.leaves[place] = leaf

    def _described(self, members: Mapping[int, torch.Tensor], keeps_views: bool) -> dict[int, Any]:
        lineages = [_lineage(self._recording.contents(x)) for x in members.values()]
        base: int | Value | None
        source: torch.Tensor | None
        if (base := self._places.get(lineages[0][0])) is not None:
            shared = _lineage(self._recording.contents(source := self._inputs[base]))
        else:
            shared = [x for x in lineages[0] if all(x in lineage for lineage in lineages)]
            is_one_result = len(members) == 1 or _are_pieces([x[len(shared) :] for x in lineages])
            source = None if is_one_result else self._recording.tensor_with(shared[-1])
        described: dict[int, Any] = {}
        for (place, tensor), lineage in zip(members.items(), lineages, strict=True):
            steps = lineage[len(shared) :]
            is_view = keeps_views and bool(steps) and lineage[: len(shared)] == shared
            is_view = is_view and _is_plain_view(tensor, source, steps)
            if source is not None and (tensor is source or is_view):
                base = self.value_of(source) if base is None else base
                ops = tuple((x.view, x.view.results.index(x.value)) for x in steps if x.view)
                grad_mode = tensor.grad_fn is not None if tensor.requires_grad else None
                described[place] = View(base, ops, grad_mode)
            else:
                if tensor.requires_grad and tensor.grad_fn is None and not lineage[1:]:
                    raise CaptureError("the function makes a new leaf that requires a gradient")
                described[place] = self.value_of(tensor)
        return described


def _lineage(contents: Contents) -> list[Contents]:
    """From the tensor that owns the memory, through each view."""
    return [*(_lineage(contents.base) if contents.base else ()), contents]


def _are_pieces(lineages: Sequence[Sequence[Contents]]) -> bool:
    """Whether each comes from another piece of one split, so that none overlaps another."""
    firsts = {lineage[0] for lineage in lineages if lineage}
    return len(firsts) == len(lineages) and len({first.view for first in firsts}) == 1


def _is_plain_view(tensor: torch.Tensor, source: Any, steps: Sequence[Contents]) -> bool:
    """Whether the view ops are all there is to it: no new sharding, hook or custom backward."""
    is_placed = any(step.view and step.view.op == "constrain" for step in steps)
    if source is None or hooks_of(tensor) or is_placed:
        return False
    node = tensor.grad_fn
    if node is None and tensor.requires_grad != source.requires_grad:
        return not tensor.requires_grad
    for _ in steps:
        if node is None or node is source.grad_fn or not node.next_functions:
            break
        if isinstance(node, BackwardCFunction):
            return False
        node = node.next_functions[0][0]
    return True
