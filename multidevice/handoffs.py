"""Lets a program take inputs late and give outputs early, so that its caller can move them.

Under data parallelism each replica runs a program of its own. The weights are gathered, and the
gradients averaged, by the caller, but at the moments when the program needs or makes them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

# The caller's own name for an input or an output.
Tag = Hashable


@dataclass(frozen=True)
class Handoffs:
    # Inputs that are fetched before their first use, and anew for each microbatch, by position.
    # A call passes meta tensors.
    fetched: tuple[tuple[int, Tag], ...] = ()
    # Outputs that are delivered once they are made. A call returns None for them.
    delivered: tuple[tuple[int, Tag], ...] = ()
    # The positions of those that may come as one term for each microbatch, to be added up.
    in_terms: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.fetched or self.delivered)


class Courier(Protocol):
    """The caller's side, for one call."""

    def begin(self, order: Sequence[tuple[bool, Tag]]) -> None:
        """Before any step. It gets every handoff to come, with whether that is a fetch."""

    def fetch(self, tag: Tag) -> torch.Tensor:
        """Contiguous, and the program's to overwrite."""

    def deliver(self, tag: Tag, local: torch.Tensor | None) -> None:
        """None on a rank that has no part of it."""

    def end(self) -> None:
        """After the last step."""


class Rehearsal(Courier, Protocol):
    """A Courier that moves nothing, and lists what it would do."""

    def take_reports(self) -> list[Any]:
        """Those that are new."""
