"""What came of one attempt to capture a function, and whether it serves the present call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import TYPE_CHECKING, Any

import torch

from shardfuse.cache import Cache
from shardfuse.frontend.pytorch.capture.signature import Description, describe, with_open_sizes
from shardfuse.frontend.pytorch.compiler.subgraphs import Subgraphs
from shardfuse.frontend.pytorch.compiler.variant import Variant
from shardfuse.frontend.pytorch.graph.assumptions import passes
from shardfuse.frontend.pytorch.state.guard import Change, Guard
from shardfuse.runtime.guards import guard_for

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.capture.capture import Capture
    from shardfuse.frontend.pytorch.graph.symbols import Extents

MAX_VARIANTS = 64


class Captured:
    """A capture, with the tensors and numbers that it now takes from Python's state."""

    def __init__(self, key: Hashable, capture: Capture, guard: Guard, generation: int) -> None:
        """`generation` counts the captures in a row before it that their own writes outdated."""
        self.key, self.capture, self.guard, self.generation = key, capture, guard, generation
        self.variants: Cache[Hashable, Variant] = Cache(MAX_VARIANTS)
        self.extents: Cache[Hashable, Extents] = Cache(MAX_VARIANTS)
        self.subgraphs: Subgraphs | None = None
        self.written = tuple(path for write, _ in capture.outcome.writes for path in write.paths)
        self._open = {number for number, axis in capture.held_numbers if axis is not None}
        self._expected = self._descriptions()
        self.objects: list[Any] = []  # the guard's, when the inputs were last taken
        self.lifted: list[torch.Tensor] = []
        self.numbers: list[float] = []
        self._ids: set[int] = set()  # of the objects, once they are asked for
        self._are_alike: Callable[..., bool] = lambda *tensors: False
        self._take_inputs()

    def is_current(self, roots: Sequence[Any]) -> bool:
        """Quick, and False in doubt. If True, `lifted` and `numbers` are those of this call."""
        return self.guard.follows(roots) and not self._take_inputs()

    def changes(self, roots: Sequence[Any]) -> list[Change]:
        """What has changed, if it is not current after all."""
        if self.guard.follows(roots) or not (changes := self.guard.bind(roots)):
            changes = self._take_inputs()
        if changes:
            self.objects, self.lifted = [], []
        return changes

    def holds_any_of(self, holders: Sequence[Any]) -> bool:
        if not self._ids:
            self._ids = set(map(id, self.objects))
        return not self._ids.isdisjoint(map(id, holders))

    def broken_assumption(self, tensors: Sequence[torch.Tensor]) -> int | None:
        """The place of a tensor whose values are not of the kind that the capture assumed."""
        for place, test, answer in self.capture.assumptions:
            if passes(test, tensors[place]) != answer:
                return place
        return None

    def _take_inputs(self) -> list[Change]:
        """Returns how the tensors differ from those of the capture."""
        is_bound = self.objects is self.guard.objects
        lifted = self.lifted if is_bound else self._tensors()
        if (lifted and not self._are_alike(*lifted)) or (not is_bound and self._are_new(lifted)):
            if changes := self._changed_tensors():
                return changes
            self._are_alike, is_bound = guard_for(lifted), False
        if not is_bound:
            self.objects, self.lifted, self._ids = self.guard.objects, lifted, set()
            self.numbers = [
                self.objects[number] if axis is None else self.objects[number].shape[axis]
                for number, axis in self.capture.held_numbers
            ]
        return []

    def _are_new(self, lifted: Sequence[torch.Tensor]) -> bool:
        """`_are_alike` does not see how a tensor is sharded."""
        return len(lifted) != len(self.lifted) or not all(map(is_, lifted, self.lifted))

    def _tensors(self) -> list[torch.Tensor]:
        objects = self.guard.objects
        return [objects[x] if isinstance(x, int) else x for x in self.capture.lifted]

    def _descriptions(self) -> list[Description]:
        return [
            with_open_sizes(tensor) if isinstance(x, int) and x in self._open else describe(tensor)
            for x, tensor in zip(self.capture.lifted, self._tensors(), strict=True)
        ]

    def _changed_tensors(self) -> list[Change]:
        changes = []
        for x, was, now in zip(
            self.capture.lifted, self._expected, self._descriptions(), strict=True
        ):
            if was != now:
                path = self.guard.nodes[x].path if isinstance(x, int) else "a tensor that it holds"
                number = torch.Size if was._replace(shape=now.shape) == now else None
                changes.append(Change(path, f"{path} was {was}, and is now {now}", number))
        return changes


@dataclass(eq=False)
class Uncaptured:
    """Why calls like this one run op by op. That is always right, so its guard may be lax."""

    key: Hashable  # None if it only concerns this call
    error: Exception
    guard: Guard = field(default_factory=lambda: Guard((), (), ()))
    # The paths whose changes are no reason to try again.
    restless: frozenset[str] = frozenset()
    has_breaks: bool = False
    is_final: bool = False  # fewer symbols would not help

    def changes(self, roots: Sequence[Any]) -> list[Change]:
        changes = [] if self.guard.follows(roots) else self.guard.bind(roots)
        return [change for change in changes if change.path not in self.restless]
