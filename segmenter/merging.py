"""The passes that choose which groups to offer for a merge, and in what order."""

from collections.abc import Hashable

from shardfuse.ir import ops
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.graph.values import Expr
from shardfuse.segmenter.graph import Node, by_position
from shardfuse.segmenter.rules import HORIZONTAL, Pattern
from shardfuse.segmenter.search import Search

# Keeps the search linear for a tensor with very many readers.
_SIBLINGS_TRIED = 4


def merge_whole(search: Search) -> bool:
    """A Fusion that one scheduler takes whole needs no search."""
    nodes = search.graph.nodes()
    return len(nodes) < 2 or search.merge(nodes, "taking the whole fusion", is_acyclic=True)


def keep_casts_close(search: Search) -> None:
    """A cast down joins the cast up before it, or the op whose only reader it is.

    So no wide copy of a narrow value is ever stored.
    """
    node_of = search.graph.node_of
    for expr in search.exprs:
        producer = expr.inputs[0].producer if _is_cast_down(expr) else None
        if producer is None or producer not in node_of:
            continue
        is_only_reader = all(use is expr or use not in node_of for use in expr.inputs[0].consumers)
        first, last = node_of[producer], node_of[expr]
        if (producer.op is ops.CAST or is_only_reader) and first is not last:
            search.merge([first, last], "keeping casts together")


def combine_reductions(search: Search) -> None:
    """Merges reductions over the same axes of one shape: side by side, or with all between."""
    graph = search.graph
    latest: dict[Hashable, Expr] = {}
    for expr in search.exprs:
        if expr.op.kind is not ops.OpKind.REDUCTION:
            continue
        signature = (operands(expr)[0].extents, expr.axes)
        earlier, latest[signature] = latest.get(signature), expr
        if earlier is None or graph.node_of[earlier] is graph.node_of[expr]:
            continue
        first, last = by_position([graph.node_of[earlier], graph.node_of[expr]])
        between = graph.on_paths(first, last, limit=search.options.max_ops_per_group)
        if between is None:
            continue
        if between or last in first.consumers:
            if "stitch" not in search.options.rules_off:
                search.merge([first, *between, last], "combining reductions", is_acyclic=True)
        elif earlier.inputs[0] is expr.inputs[0]:
            search.merge([first, last], "combining reductions", is_acyclic=True)


def complete_normalizations(search: Search) -> None:
    """An op that applies a group's statistics to one of its rows joins it, so no row is stored.

    Otherwise the log of a softmax's sum may go to the loss first, and keep the two apart.
    """
    graph = search.graph
    for expr in search.exprs:
        for row in operands(expr) if expr.op.kind is ops.OpKind.POINTWISE else ():
            if row.producer not in graph.node_of or row.producer.op.kind is ops.OpKind.REDUCTION:
                continue
            first, last = graph.node_of[row.producer], graph.node_of[expr]
            if first.pattern is not Pattern.REDUCE or first is last:
                continue
            if between := graph.on_paths(first, last, limit=search.options.max_ops_per_group):
                search.merge([first, *between, last], "stitch", is_acyclic=True)


def merge_by_levels(search: Search) -> None:
    """Rounds of merges between neighbours one level apart, with no search for cycles.

    Theorem 4.2 of Herrmann et al., SIAM J. Sci. Comput. 41(4), 2019: such merges make no cycle, so
    long as no merged producer also feeds, one level down, another pair's consumer.
    """
    while True:
        nodes = search.graph.nodes()
        levels: dict[Node, int] = {}
        for node in nodes:
            levels[node] = 1 + max((levels[producer] for producer in node.producers), default=0)
        cannot_produce: set[Node] = set()
        cannot_consume: set[Node] = set()
        merges = 0
        for producer in nodes:
            level = levels[producer]
            for consumer in [] if producer in cannot_produce else list(producer.consumers):
                if levels[consumer] != level + 1 or consumer in cannot_consume:
                    continue
                below = [node for node in producer.consumers if levels[node] == level + 1]
                above = [node for node in consumer.producers if levels[node] == level]
                if search.merge_neighbours(producer, consumer, is_acyclic=True):
                    cannot_produce.update(above, (consumer,))
                    cannot_consume.update(below, (producer,))
                    merges += 1
                    break
        # A round costs the whole graph. Once it yields little, the final pass is the quicker way.
        if not merges or (search.options.run_final_merge and merges * 16 < len(nodes)):
            return


def merge_along_edges(search: Search) -> bool:
    """Offers every producer and consumer that no other path joins (Theorem 4.1)."""
    node_of, merged = search.graph.node_of, False
    for expr in search.exprs:
        for value in expr.inputs:
            if value.producer in node_of and node_of[value.producer] is not node_of[expr]:
                merged |= search.merge_neighbours(node_of[value.producer], node_of[expr])
    return merged


def merge_siblings(search: Search) -> bool:
    """Offers unconnected groups that read the same tensor, or results of the same group."""
    node_of, merged = search.graph.node_of, False
    readers: dict[Node | TensorView, list[Expr]] = {}
    for expr in search.exprs:
        for tensor in operands(expr):
            source = (tensor.producer and node_of.get(tensor.producer)) or tensor
            if source is node_of[expr]:
                continue
            earlier = readers.setdefault(source, [])
            tried = dict.fromkeys(node_of[sibling] for sibling in earlier[-_SIBLINGS_TRIED:])
            for sibling in tried:
                first, last = by_position([node_of[sibling.exprs[0]], node_of[expr]])
                if first is not last and last not in first.consumers:
                    merged |= search.merge([first, last], HORIZONTAL)
            earlier.append(expr)
    return merged


def _is_cast_down(expr: Expr) -> bool:
    if expr.op is not ops.CAST:
        return False
    source, target = expr.inputs[0].data_type, expr.outputs[0].data_type
    return source.is_floating and target.is_floating and target.itemsize < source.itemsize
