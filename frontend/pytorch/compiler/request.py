"""What a call that is not warm asks of a capture, and which of its numbers may be symbols."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from shardfuse.frontend.pytorch.capture.signature import (
    Description,
    Key,
    describe,
    dynamic_axes,
    with_open_sizes,
)
from shardfuse.frontend.pytorch.graph.trees import Flattener


class Symbolic(IntEnum):
    """Not all of Python and torch take a symbol for a number."""

    NOTHING = 0
    SIZES = 1  # of the arguments
    ALL_THAT_CHANGES = 2


class Request(NamedTuple):
    arguments: Flattener
    tensors: list[torch.Tensor]  # the distinct ones
    roots: list[Any]  # of Python's state
    key: Key
    # For each leaf, what may change: a bool for a float, and for a tensor one for each axis.
    varying: list[Any]
    numbers: list[float]  # the present values of those
    varying_state: Collection[str]


class History:
    """Which floats, and which sizes in Python's state, one function has seen change."""

    def __init__(self) -> None:
        # By leaf: the first value of each float, or None once it has changed.
        self._floats: dict[tuple[int, int], str | None] = {}
        self.varying_state: set[str] = set()  # by path

    def request(
        self, arguments: Flattener, roots: list[Any], context: Any, symbolic: Symbolic
    ) -> Request:
        leaves, (tensors, descriptions) = arguments.leaves, described(arguments.leaves)
        takes_all = symbolic is Symbolic.ALL_THAT_CHANGES
        kinds, varying, numbers = [], [], []
        for place, (leaf, description) in enumerate(zip(leaves, descriptions, strict=True)):
            varies: Any = False
            if isinstance(description, str):
                has_changed = self._has_changed((len(leaves), place), description)
                varies = has_changed and math.isfinite(leaf) and takes_all
                numbers += [float(leaf)] * varies
                description = None if varies else description
            elif isinstance(description, Description) and not description.is_parameter:
                varies = [is_open and symbolic > 0 for is_open in dynamic_axes(leaf)]
                numbers += [leaf.shape[axis] for axis, is_open in enumerate(varies) if is_open]
                description = with_open_sizes(leaf) if symbolic else description
            varying.append(varies)
            kinds.append(description)
        key, state = Key._make((*context, tuple(kinds))), self.varying_state if takes_all else ()
        return Request(arguments, tensors, roots, key, varying, numbers, state)

    def _has_changed(self, leaf: tuple[int, int], value: str) -> bool:
        if self._floats.setdefault(leaf, value) != value:
            self._floats[leaf] = None
        return self._floats[leaf] is None


def described(leaves: Sequence[Any]) -> tuple[list[torch.Tensor], list[Hashable]]:
    """The distinct tensors, and what each leaf is. A tensor that comes again is its first place."""
    places: dict[int, int] = {}
    tensors: list[torch.Tensor] = []
    descriptions: list[Hashable] = []
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor):
            descriptions.append(leaf.hex())
        elif (first := places.setdefault(id(leaf), len(tensors))) < len(tensors):
            descriptions.append(first)
        else:
            tensors.append(leaf)
            descriptions.append(describe(leaf))
    return tensors, descriptions
