"""Keeps the ShardedTensors that are views of one another in step.

Most views are views of the shard, and need no more. One across shards, such as a row of a tensor
that is cut by rows, is a view of a mirror: a copy of part of its base, under another distribution.

    root <-- view of the shard <== mirror <-- view of the mirror's shard <== mirror ...

An update of a mirror goes to the root at once. A mirror is filled again when it is next read. That
is decided by a count of updates, which is the same on every rank, whatever each holds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.placed import Placed
from shardfuse.frontend.pytorch.tensor.moves import moved
from shardfuse.frontend.pytorch.torch_private import version_of


@dataclass(eq=False)
class Memory:
    """What would be one storage on one device."""

    root: Placed
    # The root's on one device. None once a view has been made that they would not allow.
    strides: tuple[int, ...] | None
    # Whether they are known to be torch's, so that such a view is an error.
    is_strict: bool = False
    has_mirrors: bool = False
    updates: int = 0

    def note_updates(self, written: Sequence[Alias]) -> None:
        mirrored = [(alias.mirror, alias.placed.local) for alias in written if alias.mirror]
        if len(mirrored) < len(written):
            self.updates += 1
        # A mirror goes back whole, so it must first take in the updates before its own.
        is_alone = len(written) == 1 and not written[0].is_stale
        values = [None if is_alone else local.clone() for _, local in mirrored]
        for (mirror, local), new in zip(mirrored, values, strict=True):
            if new is not None:
                mirror.refresh()
                _overwrite(local, new)
            self.updates += 1
            mirror.write_back()

    def version(self) -> int:
        """It also counts writes to `.local`, which may differ between ranks."""
        return 0 if self.root.local.is_inference() else version_of(self.root.local)


class Alias(NamedTuple):
    """A tensor's place in a Memory."""

    placed: Placed
    memory: Memory
    mirror: Mirror | None = None  # the one that its local tensor is a view of

    @property
    def is_stale(self) -> bool:
        return self.mirror is not None and self.mirror.updates != self.memory.updates

    @property
    def is_changed(self) -> bool:
        """Whether its values are not the root's own, but conjugates or negations of them."""
        mirror = self.mirror
        return mirror is not None and (mirror.change is not None or mirror.source.is_changed)

    def read(self) -> Placed:
        if self.mirror is not None:
            self.mirror.refresh()
        return self.placed

    def mirrored(self, copy: Placed, change: Callable[..., torch.Tensor] | None = None) -> Alias:
        """Fills `copy` with these values, and keeps it so. `change` must be its own inverse."""
        self.memory.has_mirrors = True
        mirror = Mirror(self, copy, change)
        mirror.refresh()
        return Alias(copy, self.memory, mirror)


@dataclass(eq=False)
class Mirror:
    source: Alias
    copy: Placed
    change: Callable[..., torch.Tensor] | None
    # The memory's count and version when the copy last agreed with it.
    updates: int = -1
    version: int = -1

    def __deepcopy__(self, memo: dict[int, Any]) -> Mirror:
        """A stale one, as a copied root has a version of its own."""
        return Mirror(deepcopy(self.source, memo), deepcopy(self.copy, memo), self.change)

    def refresh(self) -> None:
        memory = self.source.memory
        if self.updates != memory.updates:
            self._transfer(self.source.read(), self.copy)
            self.updates, self.version = memory.updates, memory.version()
        elif self.version != memory.version():
            raise InputError(
                "this view spans the shards of a tensor that has since been updated through its "
                ".local, which other ranks cannot see; take the view again"
            )

    def write_back(self) -> None:
        self._transfer(self.copy, self.source.placed)
        if self.source.mirror is not None:
            self.source.mirror.write_back()
        self.updates, self.version = self.source.memory.updates, self.source.memory.version()

    def _transfer(self, source: Placed, target: Placed) -> None:
        if not source.local.is_meta and 0 not in source.shape:
            values = moved(source, target.distribution).local
            _overwrite(target.local, self.change(values) if self.change else values)


def _overwrite(local: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(local.is_inference()), torch.no_grad():
        local.copy_(values)
        torch.autograd.graph.increment_version(local)  # torch does not, inside a dispatch
