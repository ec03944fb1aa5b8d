"""What a call that is not warm asks of a capture, and which of its numbers may be symbols."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from shardfuse.frontend.pytorch.capture.signature import (
    Description,
    Key,
    Like,
    describe,
    dynamic_axes,
    with_open_sizes,
)
from shardfuse.frontend.pytorch.graph.breaks import Reading
from shardfuse.frontend.pytorch.graph.trees import Flattener
from shardfuse.frontend.pytorch.state.access import can_be_symbol
from shardfuse.frontend.pytorch.state.guard import Change

_FEWEST_ALIKE = 4  # fewer may well be so by chance


class Symbolic(IntEnum):
    """Not all of Python and torch take a symbol for a number."""

    NOTHING = 0
    SIZES = 1  # of the arguments
    FLOATS = 2  # that change, and the sizes in Python's state
    INTS = 3  # that change


class Request(NamedTuple):
    arguments: Flattener
    tensors: list[torch.Tensor]  # the distinct ones
    roots: list[Any]  # of Python's state
    key: Key
    # For each leaf, what may change: a bool for a number, and for a tensor one for each axis,
    # or a Like.
    varying: list[Any]
    numbers: list[float]  # the present values of those
    symbolic: Symbolic
    readings: Sequence[Reading] = ()  # at the breaks that the call is known to meet


class History:
    """Which numbers, and which sizes in Python's state, one function has seen change."""

    def __init__(self) -> None:
        # By leaf: the first value of each number, or None once it has changed.
        self._numbers: dict[tuple[int, int], str | None] = {}
        # By the number of leaves: for each in an object, the first that has always been like it.
        self._firsts: dict[int, dict[int, int]] = {}
        self._state: dict[str, Symbolic] = {}  # by path, what it takes to follow its changes

    def note(self, changes: Sequence[Change]) -> None:
        self._state |= {x.path: _level(x.number) for x in changes if x.number is not None}

    def varying_state(self, symbolic: Symbolic) -> set[str]:
        return {path for path, level in self._state.items() if level <= symbolic}

    def request(
        self, arguments: Flattener, roots: list[Any], context: Any, symbolic: Symbolic
    ) -> Request:
        leaves, (tensors, descriptions) = arguments.leaves, described(arguments.leaves)
        kinds, varying, numbers = [], [], []
        firsts = self._alike(arguments.inner, descriptions) if symbolic else {}
        for place, (leaf, description) in enumerate(zip(leaves, descriptions, strict=True)):
            varies: Any = False
            if isinstance(description, str):
                has_changed = self._has_changed((len(leaves), place), description)
                kind = int if type(leaf) is int else float
                varies = has_changed and can_be_symbol(leaf) and symbolic >= _level(kind)
                numbers += [kind(leaf)] * varies
                description = kind if varies else description
            elif firsts.get(place, place) != place:
                description = varies = Like(firsts[place])
            elif isinstance(description, Description) and not description.is_parameter:
                varies = [is_open and symbolic > 0 for is_open in dynamic_axes(leaf)]
                numbers += [leaf.shape[axis] for axis, is_open in enumerate(varies) if is_open]
                description = with_open_sizes(leaf) if symbolic else description
            varying.append(varies)
            kinds.append(description)
        key = Key._make((*context, tuple(kinds)))
        return Request(arguments, tensors, roots, key, varying, numbers, symbolic)

    def _alike(self, inner: Collection[int], descriptions: Sequence[Hashable]) -> dict[int, int]:
        """A cache's layers share their symbols, and so their kernels, until they first differ."""
        before, groups = self._firsts.get(len(descriptions), {}), defaultdict(list)
        for place in sorted(inner):
            if isinstance(own := descriptions[place], Description) and not own.is_parameter:
                groups[before.get(place), own].append(place)
        firsts = {
            place: group[0] if len(group) >= _FEWEST_ALIKE else place
            for group in groups.values()
            for place in group
        }
        if firsts:
            self._firsts[len(descriptions)] = firsts
        return firsts

    def _has_changed(self, leaf: tuple[int, int], value: str) -> bool:
        if self._numbers.setdefault(leaf, value) != value:
            self._numbers[leaf] = None
        return self._numbers[leaf] is None


def _level(kind: type) -> Symbolic:
    return Symbolic.INTS if kind is int else Symbolic.FLOATS


def described(leaves: Sequence[Any]) -> tuple[list[torch.Tensor], list[Hashable]]:
    """The distinct tensors, and what each leaf is. A tensor that comes again is its first place."""
    places: dict[int, int] = {}
    tensors: list[torch.Tensor] = []
    descriptions: list[Hashable] = []
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor):
            descriptions.append(repr(leaf) if type(leaf) is int else float.__repr__(leaf))
        elif (first := places.setdefault(id(leaf), len(tensors))) < len(tensors):
            descriptions.append(first)
        else:
            tensors.append(leaf)
            descriptions.append(describe(leaf))
    return tensors, descriptions
