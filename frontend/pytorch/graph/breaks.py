"""The places where a function needs a tensor's values, and its capture cut at those places."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardfuse.frontend.pytorch.graph.nodes import (
    CaptureError,
    Node,
    Value,
    needed,
    operands_of,
    worth_saving,
)

# The elements of a tensor that the host has read.
Reading = tuple[Any, ...]


class Break(NamedTuple):
    value: Value
    source: str
    reading: Reading  # that the capture went on with
    is_symbol: tuple[bool, ...]  # for each element, whether another may take its place


class Breaking(NamedTuple):
    """Lets a capture's graph break."""

    readings: Sequence[Reading]  # at the first breaks
    likely: Sequence[Break]  # those of an earlier capture, from which to guess the others
    reads_symbols: bool


class Subgraph(NamedTuple):
    """What runs before a break, and has not run before an earlier one."""

    nodes: Sequence[Node]
    carried: Sequence[Value]  # the results that later programs take


def split(
    nodes: Sequence[Node], inputs: Iterable[Value], breaks: Sequence[Break], ends: Sequence[Value]
) -> list[Subgraph]:
    """Effects and updates all wait for the last program, so a call can start over after a break."""
    at_hand, subgraphs = set(inputs), []
    pure = [node for node in nodes if not node.is_effect]
    for place, at in enumerate(breaks):
        own = needed(pure, [at.value], at_hand)
        made = {value for node in own for value in node.results}
        if not made.union(at_hand).issuperset([at.value, *operands_of(own)]):
            raise CaptureError(f"{at.source} needs the values of a gradient")
        goals = [*(later.value for later in breaks[place + 1 :]), *ends]
        rest = (x for x in needed(nodes, goals, at_hand) if made.isdisjoint(x.results))
        carried = worth_saving(own, [*goals, *operands_of(rest)], at_hand, ())
        at_hand.update(carried)
        subgraphs.append(Subgraph(own, carried))
    return subgraphs
