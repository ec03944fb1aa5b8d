"""A graph of groups that stays acyclic as its nodes merge."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from shardfuse.ir import ops
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.transforms.rewrite import topological_order
from shardfuse.segmenter.rules import Pattern, pattern_of

_POSITION, _PRODUCERS, _CONSUMERS = map(attrgetter, ("position", "producers", "consumers"))


@dataclass(eq=False, slots=True)
class Node:
    """Neighbours are dict keys, not a set, so that every rank walks them in the same order."""

    exprs: list[Expr]
    # Lower than every consumer's, which bounds the search for a path.
    position: int
    pattern: Pattern
    segment_sets: list[Expr]
    producers: dict[Node, None] = field(default_factory=dict)
    consumers: dict[Node, None] = field(default_factory=dict)

    def __str__(self) -> str:
        named = [f"{expr.outputs[0].name}={expr.op}" for expr in in_order(self.exprs)]
        return f"{{{' '.join(named if len(named) <= 5 else [*named[:2], '...', *named[-2:]])}}}"


def _node(exprs: Sequence[Expr], position: int) -> Node:
    pattern = max([pattern_of(expr.op) for expr in exprs])
    return Node(list(exprs), position, pattern, [x for x in exprs if x.op is ops.SEGMENT_SET])


def in_order(exprs: Iterable[Expr]) -> list[Expr]:
    return sorted(exprs, key=attrgetter("number"))


def _finished_at(exprs: Sequence[Expr]) -> int:
    """A `set` that only hands a result out, at a program's end, must not hold its work back."""
    return next((x for x in reversed(exprs) if x.op is not ops.SET), exprs[-1]).number


def by_position(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=_POSITION)


class GroupGraph:
    def __init__(self, groups: Sequence[Sequence[Expr]]) -> None:
        """The groups are in order."""
        # Updates in place go last, as they must follow every reader of the old value.
        ordered = sorted(groups, key=lambda exprs: exprs[0].op is ops.ASSIGN)
        self._nodes = dict.fromkeys(map(_node, ordered, itertools.count()))
        self.node_of = node_of = {expr: node for node in self._nodes for expr in node.exprs}
        for expr, node in node_of.items():
            earlier: list[Any] = [value.producer for value in expr.inputs]
            earlier += self._readers(expr.inputs[1]) if expr.op is ops.ASSIGN else []
            for producer in map(node_of.get, earlier):
                if producer is not None and producer is not node:
                    node.producers[producer] = producer.consumers[node] = None

    def _readers(self, value: Val) -> list[Expr]:
        """The Exprs that read a tensor's memory, through views too."""
        readers = [use for use in value.consumers if use in self.node_of]
        for reader in readers:
            if reader.op.kind is ops.OpKind.VIEW:
                readers += (use for use in reader.outputs[0].consumers if use in self.node_of)
        return readers

    def nodes(self) -> list[Node]:
        """Producers first."""
        return by_position(self._nodes)

    def links(self, producer: Node, consumer: Node) -> list[tuple[Expr, Expr]]:
        """The Exprs at the two ends of each value that passes between the nodes."""
        ends = ((value.producer, expr) for expr in consumer.exprs for value in expr.inputs)
        return [(a, b) for a, b in ends if a is not None and self.node_of.get(a) is producer]

    def on_paths(self, first: Node, last: Node, limit: int) -> list[Node] | None:
        """The nodes on paths from one to the other, in order; None if they lie too far apart."""
        if last.position - first.position > 4 * limit:
            return None
        ancestors = set(_between(last, first, _PRODUCERS))
        return by_position(filter(ancestors.__contains__, _between(first, last, _CONSUMERS)))

    def joined_only_directly(self, producer: Node, consumer: Node) -> bool:
        """Merging two nodes makes a cycle exactly when a path through a third joins them."""
        # One of the two searches mostly ends at once, where the other would cross every layer.
        searches = (
            _between(producer, consumer, _CONSUMERS),
            _between(consumer, producer, _PRODUCERS),
        )
        for later, earlier in zip(*searches, strict=False):
            if later in consumer.producers or earlier in producer.consumers:
                return False
        return True

    def merge(self, producer: Node, consumer: Node) -> Node:
        """`producer` is the earlier of the two. They need not be neighbours."""
        position = self._make_room(producer, consumer)
        is_larger = len(producer.exprs) >= len(consumer.exprs)
        kept, gone = (producer, consumer) if is_larger else (consumer, producer)
        if consumer in producer.consumers:
            del producer.consumers[consumer], consumer.producers[producer]
        for neighbour in gone.producers:
            del neighbour.consumers[gone]
            neighbour.consumers[kept] = kept.producers[neighbour] = None
        for neighbour in gone.consumers:
            del neighbour.producers[gone]
            neighbour.producers[kept] = kept.consumers[neighbour] = None
        kept.exprs += gone.exprs
        kept.segment_sets += gone.segment_sets
        kept.position, kept.pattern = position, max(kept.pattern, gone.pattern)
        del self._nodes[gone]
        self.node_of.update(dict.fromkeys(gone.exprs, kept))
        return kept

    def sorted_groups(self) -> list[list[Expr]]:
        """Producers first, and otherwise in the order that the program finishes them."""
        groups = {node: in_order(node.exprs) for node in self._nodes}
        nodes = sorted(groups, key=lambda node: _finished_at(groups[node]))
        return [groups[node] for node in topological_order({n: n.producers for n in nodes})]

    def _make_room(self, producer: Node, consumer: Node) -> int:
        """Reorders the nodes between the two so that both can share the returned position."""
        if not any(node.position < consumer.position for node in producer.consumers):
            return consumer.position
        if not any(node.position > producer.position for node in consumer.producers):
            return producer.position
        after = by_position(_between(producer, consumer, _CONSUMERS))
        before = by_position(_between(consumer, producer, _PRODUCERS))
        positions = sorted(node.position for node in (*before, *after, producer, consumer))
        for node, position in zip(before, positions, strict=False):
            node.position = position
        for node, position in zip(after, positions[-len(after) :], strict=True):
            node.position = position
        return positions[len(before)]


def _between(
    start: Node, end: Node, neighbours: Callable[[Node], Iterable[Node]]
) -> Iterator[Node]:
    """The nodes reached from `start` that lie strictly between the two, the nearest first."""
    low, high = min(start.position, end.position), max(start.position, end.position)
    found: set[Node] = set()
    pending = [start]
    for reached in pending:
        for node in neighbours(reached):
            if low < node.position < high and node not in found:
                found.add(node)
                pending.append(node)
                yield node
