"""The segmenter: merges neighbouring groups for as long as a test allows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.fusion import Fusion
from shardfuse.ir.tensor_view import TensorView, operands
from shardfuse.ir.values import Expr
from shardfuse.segmenter.graph import GroupGraph, Node, in_order
from shardfuse.segmenter.segmented_fusion import Boundaries, SegmentedFusion

# Given a group's Exprs and outputs: the name of the scheduler that takes it, or None.
CanMerge = Callable[[Sequence[Expr], Sequence[TensorView]], str | None]

# Keeps the search linear for a tensor with very many readers.
_SIBLINGS_TRIED = 4


@dataclass(frozen=True, kw_only=True)
class SegmentCandidateFinderOptions:
    # Each resharding Expr is alone in its group, and all else merges; no scheduler is asked.
    only_segment_resharding_exprs: bool = False


class SegmentCandidateFinder:
    @staticmethod
    def segment(
        fusion: Fusion,
        inputs: Sequence[object] | None = None,
        options: SegmentCandidateFinderOptions | None = None,
        *,
        can_merge: CanMerge | None = None,
    ) -> SegmentedFusion:
        """With no `can_merge`, any merge that makes no cycle is allowed.

        Groups are chosen from symbolic sizes and hold for all inputs, so `inputs` may be None.
        """
        only_resharding = options is not None and options.only_segment_resharding_exprs
        test = None if only_resharding else can_merge
        exprs = [expr for expr in fusion.exprs() if not expr.is_scalar]
        resharding = set(filter(is_resharding, exprs))
        boundaries = Boundaries(fusion)

        def scheduler_of(group: Sequence[Expr]) -> str:
            if group[0] in resharding:
                return "communication"
            name = "compute" if test is None else test(group, boundaries.outputs(group))
            assert name is not None, f"no scheduler takes {group}"
            return name

        def allowed(producer: Node, consumer: Node) -> bool:
            if producer.exprs[0] in resharding or consumer.exprs[0] in resharding:
                return False
            if not only_resharding and _crosses_segment_set(producer, consumer):
                return False
            if not graph.joined_only_directly(producer, consumer):
                return False
            if test is None:
                return True
            group = in_order(producer.exprs + consumer.exprs)
            return test(group, boundaries.outputs(group)) is not None

        graph = GroupGraph(exprs)
        while _merge_round(graph, exprs, allowed) or _merge_siblings(graph, exprs, allowed):
            pass
        return SegmentedFusion(fusion, graph.sorted_groups(), scheduler_of)


def _merge_round(
    graph: GroupGraph, exprs: Sequence[Expr], allowed: Callable[[Node, Node], bool]
) -> bool:
    """Tries every edge once, in the program's order. Returns whether anything merged."""
    merged = False
    for expr in exprs:
        for value in expr.inputs:
            if value.producer in graph.node_of:
                producer, consumer = graph.node_of[value.producer], graph.node_of[expr]
                if producer is not consumer and allowed(producer, consumer):
                    graph.merge(producer, consumer)
                    merged = True
    return merged


def _merge_siblings(
    graph: GroupGraph, exprs: Sequence[Expr], allowed: Callable[[Node, Node], bool]
) -> bool:
    """Merges groups that read the same tensor, or results of the same group."""
    merged = False
    readers: dict[Node | TensorView, list[Expr]] = {}
    for expr in exprs:
        for tensor in operands(expr):
            source = (tensor.producer and graph.node_of.get(tensor.producer)) or tensor
            if source is graph.node_of[expr]:
                continue
            earlier = readers.setdefault(source, [])
            for sibling in earlier[-_SIBLINGS_TRIED:]:
                pair = sorted(
                    {graph.node_of[sibling], graph.node_of[expr]}, key=attrgetter("position")
                )
                if len(pair) == 2 and allowed(*pair):
                    graph.merge(*pair)
                    merged = True
            earlier.append(expr)
    return merged


def _crosses_segment_set(producer: Node, consumer: Node) -> bool:
    fences = {expr for expr in producer.exprs if expr.op is ops.SEGMENT_SET}
    return any(value.producer in fences for expr in consumer.exprs for value in expr.inputs)
