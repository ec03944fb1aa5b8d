"""The state of one segmentation, and the one place where a merge is made or refused."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, results
from shardfuse.ir.graph.values import Expr
from shardfuse.segmenter.graph import GroupGraph, Node, in_order
from shardfuse.segmenter.groups import COMMUNICATION, COMPUTE
from shardfuse.segmenter.options import CanMerge, Refusal, SegmentCandidateFinderOptions
from shardfuse.segmenter.regions import regions
from shardfuse.segmenter.rules import Link, Pattern, rule_for

Log = Callable[[str], None]


class Search:
    """With no `can_merge`, no rule and no limit applies."""

    def __init__(
        self,
        fusion: Fusion,
        options: SegmentCandidateFinderOptions,
        can_merge: CanMerge | None,
        log: Log | None,
        phases: Mapping[Expr, int],
        ordered: Collection[Expr],
    ) -> None:
        self.fusion = fusion
        self.options = options
        self.can_merge = can_merge
        self.log = log
        self.exprs = [expr for expr in fusion.exprs() if not expr.is_scalar]
        by_resharding = options.only_segment_resharding_exprs
        self.resharding = {expr for expr in self.exprs if by_resharding and is_resharding(expr)}
        self.phases = {expr: (phases.get(expr), n) for expr, n in regions(self.exprs).items()}
        movable = self.resharding.union(x for x in self.exprs if x not in ordered)
        runs = itertools.groupby(self.exprs, lambda x: x if x in movable else self.phases[x])
        self.graph = GroupGraph([list(run) for _, run in runs])
        self._outputs = set(fusion.outputs())
        # A group never shrinks, so its size tells its versions apart.
        self._refused: set[tuple[Node, int, Node, int]] = set()

    def outputs_of(self, exprs: Sequence[Expr]) -> list[TensorView]:
        inside, live = set(exprs), self.graph.node_of
        return [
            tensor
            for expr in exprs
            for tensor in results(expr)
            if tensor in self._outputs
            or any(use in live and use not in inside for use in tensor.consumers)
        ]

    def role_of(self, exprs: Sequence[Expr], outputs: Sequence[TensorView]) -> str:
        return COMMUNICATION if exprs[0] in self.resharding else COMPUTE

    def merge_neighbours(self, producer: Node, consumer: Node, is_acyclic: bool = False) -> bool:
        """Merges along an edge, by the first of its rules that is on."""
        key = (producer, len(producer.exprs), consumer, len(consumer.exprs))
        if key in self._refused:
            return False
        rules = ["acyclic"]
        if self.can_merge is not None:
            ends = self.graph.links(producer, consumer)
            links = (Link(a.op, b.op, producer.pattern, consumer.pattern) for a, b in ends)
            rules = list(dict.fromkeys(map(rule_for, links))) or ["assign"]
        rule = next((rule for rule in rules if rule not in self.options.rules_off), rules[0])
        if not self.merge([producer, consumer], rule, is_acyclic):
            self._refused.add(key)
            return False
        return True

    def merge(self, nodes: Sequence[Node], rule: str, is_acyclic: bool = False) -> bool:
        """The nodes are in order. Unless the caller knows that no cycle results, they are two."""
        objection = self._objection(nodes, rule, is_acyclic)
        if self.log is not None:
            verdict = "merged" if objection is None else f"refused: {objection}"
            self.log(f"{' + '.join(map(str, nodes))} by {rule}: {verdict}")
        if objection is None:
            merged = nodes[0]
            for node in nodes[1:]:
                merged = self.graph.merge(merged, node)
        return objection is None

    def _objection(self, nodes: Sequence[Node], rule: str, is_acyclic: bool) -> str | None:
        options = self.options
        firsts = [node.exprs[0] for node in nodes]
        if not self.resharding.isdisjoint(firsts):
            return "a resharding stays alone"
        if len(set(map(self.phases.__getitem__, firsts))) > 1:
            return "they are scheduled apart"
        if not options.only_segment_resharding_exprs and _crosses_segment_set(nodes):
            return "segment_set lies between"
        if self.can_merge is not None:
            if any(node.pattern is Pattern.OPAQUE for node in nodes):
                return "a library call stays alone"
            if rule in options.rules_off:
                return "that rule is off"
            if sum(len(node.exprs) for node in nodes) > options.max_ops_per_group:
                return f"a group has at most {options.max_ops_per_group} ops"
        if not is_acyclic and not self.graph.joined_only_directly(*nodes):
            return "another path joins them, which would become a cycle"
        if self.can_merge is None:
            return None
        exprs = in_order(expr for node in nodes for expr in node.exprs)
        if verdict := self.can_merge(exprs, self.outputs_of(exprs)):
            return None
        return verdict.reason if isinstance(verdict, Refusal) else "no scheduler takes it"


def _crosses_segment_set(nodes: Sequence[Node]) -> bool:
    segment_sets = [expr for node in nodes for expr in node.segment_sets]
    if not segment_sets:
        return False
    inside = {expr for node in nodes for expr in node.exprs}
    return any(not inside.isdisjoint(expr.outputs[0].consumers) for expr in segment_sets)
