"""What a captured function hands back or leaves behind, beside the values that it computes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from shardfuse.frontend.pytorch.graph.nodes import Node, Value
from shardfuse.frontend.pytorch.graph.trees import Structure


@dataclass(frozen=True)
class View:
    """A tensor that is an input or a computed value, or shares memory with it.

    A call makes it with torch's own view ops, so that updates and gradients pass as in eager torch.
    """

    base: int | Value  # an int is an input's place
    # Each view op, and which of its results is taken.
    steps: tuple[tuple[Node, int], ...] = ()
    grad_mode: bool | None = None  # that it was made in; None where the caller's serves


@dataclass
class Outcome:
    returned: Structure
    # The new contents of each list, dict or object among the arguments that was changed.
    changed: dict[int, Structure]
    # Each Write to other objects, with its values.
    writes: list[tuple[Any, Structure]]
    # Of all those, in order. Each is a Value, a View or a number, perhaps symbolic.
    leaves: list[Any]
    inner: set[int]  # the leaves that are kept inside an object
