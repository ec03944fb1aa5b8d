"""Finds the layers of a capture that are alike, so that only the first few need be translated.

It goes by the ops alone. A layer with a window, a hook or a number of its own has other ops, and
parts the layers before it from those after it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardfuse.frontend.pytorch.graph.nodes import Node, Value
from shardfuse.frontend.pytorch.specs import P
from shardfuse.ir.graph.tensor_view import TensorView, viewed
from shardfuse.ir.transforms.repeats import KEPT
from shardfuse.ir.transforms.wiring import Column, Wiring
from shardfuse.stack import module_of

# With fewer, finding and copying the layers takes as long as planning them.
FEWEST_PERIODS_LEFT_OUT, FEWEST_NODES_LEFT_OUT = 3, 256
# A period may have several steps that are like its first.
_LENGTHS_TRIED = 8
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = {bool, str, type(None), P, torch.dtype, torch.device, torch.layout, torch.memory_format}


@dataclass(frozen=True)
class Layers:
    """`count` periods in a row, each of `length` nodes."""

    start: int
    length: int
    count: int
    columns: Sequence[Column[Value]]

    def end_of(self, periods: int) -> int:
        return self.start + periods * self.length

    def following(self, nodes: Sequence[Node]) -> dict[str, str]:
        names = [module_of(node.source) for node in nodes[self.start : self.end_of(self.count)]]
        return dict(zip(names, names[self.length :], strict=False))

    def pass_on_a_view(self, nodes: Sequence[Node], tensors: Mapping[Value, TensorView]) -> bool:
        """Whether one views a view that the one before has made of what it was handed.

        Views in a row become one, which depends on how many they were.
        """
        made = {own[0] for own, is_new in self.columns if is_new}
        chained = {own[0] for own, _ in self.columns if own[0] is not own[1]} - made
        for node in nodes[self.start : self.end_of(2)]:
            holders = {viewed(tensors[value]) for value in node.operands if value in chained}
            chained.update(y for y in node.results if y and viewed(tensors[y]) in holders)
        return any(own[1] in chained for own, is_new in self.columns if is_new)


def with_early_aliases(nodes: Sequence[Node]) -> list[Node]:
    """Each just after its operand. A capture names all its results and gradients at its end."""
    made, places = dict[Value | None, int](), dict[Node, int]()
    for place, node in enumerate(nodes):
        if node.name in ("alias", "detach"):
            place = made.get(node.operands[0], place)
        places[node] = place
        for value in node.results:
            made[value] = place
    return sorted(nodes, key=places.__getitem__)


def repeated_layers(
    nodes: Sequence[Node],
    inputs: Collection[Value],
    shape_of: Callable[[Value], Hashable],
    roles: Mapping[Value, Hashable],
    sources: Mapping[Value, Value],
) -> list[Layers]:
    """Each period has inputs of its own.

    Values are only alike in equal `roles`. One of `sources` stands for a use of its input too.
    """

    def form(node: Node) -> Hashable:
        if node.is_random:  # each draws from a place of its own
            return node
        given = _form_of(node.arguments), *node.named, _form_of(tuple(node.named.values()))
        made = [y and (y.dtype, shape_of(y)) for y in node.results]
        return node.op, node.source, node.is_effect, len(node.seed), given, *made

    if len(nodes) < FEWEST_NODES_LEFT_OUT:
        return []
    uses = [[*node.operands, *filter(None, node.results)] for node in nodes]
    for used in uses if sources else ():
        used += [sources[value] for value in used if value in sources]
    forms = [(form(node), *map(roles.get, used)) for node, used in zip(nodes, uses, strict=True)]
    wiring = Wiring(forms, uses)
    first_uses = {x: n for n, used in reversed(list(enumerate(uses))) for x in used if x in inputs}
    # By kind, the steps that read a new input, last first.
    candidates: dict[int, list[int]] = defaultdict(list)
    for place in (starts := sorted(set(first_uses.values())))[::-1]:
        candidates[wiring.kinds[place]].append(place)
    found: list[Layers] = []
    for start in starts:
        (later := candidates[wiring.kinds[start]]).pop()
        if found and start < found[-1].end_of(found[-1].count):
            continue
        for length in (place - start for place in later[: -_LENGTHS_TRIED - 1 : -1]):
            left_out = (count := wiring.periods(start, length)) - KEPT
            if left_out >= FEWEST_PERIODS_LEFT_OUT and left_out * length >= FEWEST_NODES_LEFT_OUT:
                found.append(Layers(start, length, count, wiring.columns(start, length, count)))
                break
    return found


def _form_of(arguments: Sequence[Any]) -> Hashable:
    return tuple([x if type(x) is int else _form_of_one(x) for x in arguments])


def _form_of_one(given: Any) -> Any:
    if (kind := type(given)) is Value:
        return kind
    if kind in _SYMBOLS:
        return kind, given.node.expr
    if isinstance(given, list | tuple):
        return _form_of(given)
    if kind in (float, complex):
        return kind, repr(given)  # which tells 0.0 from -0.0
    return kind, given if kind in _PLAIN else id(given)
