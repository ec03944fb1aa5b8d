"""The cheapest way to part two nodes, where a net that has nodes on both sides costs its weight."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

Net = tuple[int, Sequence[Hashable]]
Capacities = dict[Hashable, dict[Hashable, float]]


def min_cut(nets: Sequence[Net], source: Hashable, sink: Hashable) -> set[Hashable]:
    """The nodes on the source's side. It is Dinic's maximum flow, with an edge for each net."""
    residual: Capacities = defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float) -> None:
        residual[start][end] = capacity
        residual[end].setdefault(start, 0)

    for number, (weight, nodes) in enumerate(nets):
        if len(set(nodes)) > 1:
            connect(entry := (number, "in"), way_out := (number, "out"), weight)
            for node in nodes:
                connect(node, entry, math.inf)
                connect(way_out, node, math.inf)
    while sink in (depths := _depths(residual, source)):
        untried = {
            node: [end for end in residual[node] if depths.get(end) == depth + 1]
            for node, depth in depths.items()
        }
        path = [source]
        while path:
            if (node := path[-1]) == sink:
                steps = list(itertools.pairwise(path))
                flow = min(residual[start][end] for start, end in steps)
                for start, end in steps:
                    residual[start][end] -= flow
                    residual[end][start] += flow
                path = [source]
            elif not untried[node]:
                path.pop()
                if path:
                    untried[path[-1]].pop()
            elif residual[node][untried[node][-1]]:
                path.append(untried[node][-1])
            else:
                untried[node].pop()
    return set(depths)


def _depths(residual: Capacities, source: Hashable) -> dict[Hashable, int]:
    depths, pending = {source: 0}, deque([source])
    while pending:
        for end, capacity in residual[start := pending.popleft()].items():
            if capacity and end not in depths:
                depths[end] = depths[start] + 1
                pending.append(end)
    return depths
