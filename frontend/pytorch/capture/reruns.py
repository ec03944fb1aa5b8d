"""Lets a backward run a region of the forward again, with the same random numbers.

Inside a region, a random op takes its seed as an operand. The forward saves the seed, and the
backward draws from it again.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from shardfuse.frontend.pytorch.graph.nodes import Node, Value
from shardfuse.frontend.pytorch.lowering.math_rules import DRAWN_IN_KERNELS
from shardfuse.frontend.pytorch.state.reach import Unrepeatable

# The ops of a region that may be run only once, in order: each one's name, and itself if it is.
Region = list[tuple[str, Node | None]]


class Reruns:
    def __init__(self, nodes: list[Node]) -> None:
        self.kept: set[Node] = set()  # the forward saves their results
        self._nodes = nodes
        self._open: list[Region] = []
        # What the region that is running again has yet to meet, by name.
        self._left: dict[str, deque[Node | None]] | None = None

    @property
    def is_running_again(self) -> bool:
        return self._left is not None

    @contextmanager
    def first_run(self) -> Iterator[Region]:
        self._open.append(region := Region())
        try:
            yield region
        finally:
            self._open.pop()

    @contextmanager
    def again(self, region: Region) -> Iterator[None]:
        outer = self._open, self._left
        self._open, self._left = [], defaultdict(deque)
        for name, node in region:
            self._left[name].append(node)
        # A backward usually runs after autocast's block has ended, and finds none of its casts.
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            self._open, self._left = outer

    def add(self, node: Node, is_kept: bool) -> Node:
        """Returns the node whose results stand for this one's, which may be the first run's."""
        if self._open or self.is_running_again:
            if node.op in ("seed", "attention"):
                return self._once(node.name, node, is_kept or node.is_random)
            if node.is_random:
                seed = self._once(node.name, _seed_for(node), True)
                node = replace(node, seed=tuple(filter(None, seed.results)))
        self._nodes.append(node)
        return node

    def _once(self, name: str, node: Node, is_kept: bool) -> Node:
        first = node if is_kept else None
        if self._left is not None:
            first = self._left[name].popleft() if self._left[name] else None
            if first is None and node.is_random:
                raise Unrepeatable(
                    f"{node.source} draws random numbers that the checkpoint's first run did not"
                )
        for region in self._open:
            region.append((name, first))
        if first in (node, None):
            self._nodes.append(node)
        self.kept.update([node] * (first is node))
        return first or node


def _seed_for(node: Node) -> Node:
    """It is the one that the op would take by itself, so a checkpoint changes no number."""
    op, count = ("rng_state", 2) if node.name in DRAWN_IN_KERNELS else ("seed", 1)
    return Node(op, (), {}, tuple(Value((), torch.int64) for _ in range(count)), node.source)
