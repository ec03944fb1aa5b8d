"""An order for a capture's tensors and ops that follows from its graph alone.

Each process goes through a set of strings in an order of its own, so the ranks may record one
program in several. The user's order is the better schedule, and is kept unless the ranks differ.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from shardfuse.frontend.pytorch.graph.nodes import Node, Value
from shardfuse.frontend.pytorch.torch_private import sequence_number_of, set_sequence_number

Vertex = TypeVar("Vertex")
# Any other path may show what only this rank has: an address, a device or a shard's values.
_SHARED_PATH = re.compile(r"(?!.*\d{9})[\w.\[\]'/ -]+")


def shared_name(path: str | None) -> str:
    """The path of a tensor in Python's state, or "" if the ranks may spell it differently."""
    return path if path and _SHARED_PATH.fullmatch(path) else ""


def ordered(nodes: Sequence[Node], ends: Iterable[Value]) -> list[Node]:
    """Those that the ends need, each as late as it can be. None moves across an effect."""
    makers = {value: node for node in nodes for value in node.results}
    roots = [*(makers[x] for x in ends if x in makers), *(x for x in nodes if x.is_effect)]
    needed = _postorder(roots, lambda node: (makers[x] for x in node.operands if x in makers))
    effects = dict(zip(nodes, accumulate(node.is_effect for node in nodes), strict=True))
    return sorted(needed, key=lambda node: (effects[node], not node.is_effect))


def renumber(ends: Iterable[Any], steps: Collection[Any]) -> dict[int, int]:
    """Autograd runs these nodes, and so adds up gradients, by their sequence numbers.

    Returns the old number of each new one.
    """
    found = _postorder(ends, lambda node: (x for x, _ in node.next_functions if x in steps))
    found = [node for node in found if not hasattr(node, "variable")]  # leaves have no number
    old = list(map(sequence_number_of, found))
    for node, number in zip(found, sorted(old), strict=True):
        set_sequence_number(node, number)
    return dict(zip(sorted(old), old, strict=True))


def _postorder(
    roots: Iterable[Vertex], before: Callable[[Vertex], Iterable[Vertex]]
) -> list[Vertex]:
    """With a stack of its own, as a model is deeper than Python's."""
    found: list[Vertex] = []
    seen: set[Vertex] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        if (vertex := next((x for x in stack[-1][1] if x not in seen), None)) is None:
            found.append(stack.pop()[0])
        else:
            seen.add(vertex)
            stack.append((vertex, iter(before(vertex))))
    return found[:-1]
