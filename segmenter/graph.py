"""A graph of groups that stays acyclic as its nodes merge."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from shardfuse.ir.values import Expr


@dataclass(eq=False)
class Node:
    """Neighbours are dict keys, not a set, so that every rank walks them in the same order."""

    exprs: list[Expr]
    # Lower than every consumer's, which bounds the search for a path.
    position: int
    producers: dict[Node, None] = field(default_factory=dict)
    consumers: dict[Node, None] = field(default_factory=dict)


def in_order(exprs: Iterable[Expr]) -> list[Expr]:
    return sorted(exprs, key=attrgetter("number"))


class GroupGraph:
    def __init__(self, exprs: Sequence[Expr]) -> None:
        self.node_of = {expr: Node([expr], position) for position, expr in enumerate(exprs)}
        for expr, node in self.node_of.items():
            for value in expr.inputs:
                if value.producer in self.node_of:
                    producer = self.node_of[value.producer]
                    node.producers[producer] = producer.consumers[node] = None

    def joined_only_directly(self, producer: Node, consumer: Node) -> bool:
        """Merging two nodes makes a cycle exactly when a path through a third joins them."""
        return not any(consumer in node.consumers for node in _descendants(producer, consumer))

    def merge(self, producer: Node, consumer: Node) -> None:
        """`producer` is the earlier of the two. They need not be neighbours."""
        position = self._make_room(producer, consumer)
        kept, gone = sorted((producer, consumer), key=lambda node: -len(node.exprs))
        if consumer in producer.consumers:
            del producer.consumers[consumer], consumer.producers[producer]
        for neighbour in gone.producers:
            del neighbour.consumers[gone]
            neighbour.consumers[kept] = kept.producers[neighbour] = None
        for neighbour in gone.consumers:
            del neighbour.producers[gone]
            neighbour.producers[kept] = kept.consumers[neighbour] = None
        kept.exprs += gone.exprs
        kept.position = position
        self.node_of.update(dict.fromkeys(gone.exprs, kept))

    def sorted_groups(self) -> list[list[Expr]]:
        """Producers first, and otherwise in the order that the program finishes them."""
        groups = {node: in_order(node.exprs) for node in dict.fromkeys(self.node_of.values())}
        waiting = {node: len(node.producers) for node in groups}
        ready = sorted((groups[node][-1].number, node) for node in groups if not waiting[node])
        ordered = []
        while ready:
            _, node = heapq.heappop(ready)
            ordered.append(groups[node])
            for consumer in node.consumers:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    heapq.heappush(ready, (groups[consumer][-1].number, consumer))
        assert len(ordered) == len(groups), "the groups form a cycle"
        return ordered

    def _make_room(self, producer: Node, consumer: Node) -> int:
        """Reorders the nodes between the two so that both can share the returned position."""
        after = _descendants(producer, consumer)
        if not after:
            return consumer.position
        before = _between(consumer, producer, attrgetter("producers"))
        positions = sorted(node.position for node in (*before, *after, producer, consumer))
        for node, position in zip(before, positions, strict=False):
            node.position = position
        for node, position in zip(after, positions[-len(after) :], strict=True):
            node.position = position
        return positions[len(before)]


def _descendants(producer: Node, consumer: Node) -> list[Node]:
    return _between(producer, consumer, attrgetter("consumers"))


def _between(start: Node, end: Node, neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The nodes reached from `start` that lie strictly between the two, by position."""
    low, high = sorted((start.position, end.position))
    found: set[Node] = set()
    stack = [start]
    while stack:
        for node in neighbours(stack.pop()):
            if low < node.position < high and node not in found:
                found.add(node)
                stack.append(node)
    return sorted(found, key=attrgetter("position"))
