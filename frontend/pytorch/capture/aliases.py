"""Takes mutation out of a capture.

A tensor's contents are a Value, which an update in place replaces. Writing through a view also
gives its base new contents, and the base's other views are taken again when they are next read.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from shardfuse.frontend.pytorch.graph.nodes import CaptureError, Node, Value

aten = torch.ops.aten
_RESHAPES = ("view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "constrain")
_PIECES = ("split", "split_with_sizes", "unsafe_split")


@dataclass(eq=False, slots=True)
class Contents:
    value: Value
    # For a view: its base's contents, and the Node that made it from the base's value of that time.
    base: Contents | None = None
    view: Node | None = None

    @property
    def root(self) -> Contents:
        return self if self.base is None else self.base.root

    def read(self, nodes: list[Node]) -> Value:
        if self.base is None or self.view is None:
            return self.value
        if (now := self.base.read(nodes)) is not self.view.arguments[0]:
            place, results = self._place(self.view), tuple(map(_another, self.view.results))
            self.view = replace(
                self.view, arguments=(now, *self.view.arguments[1:]), results=results
            )
            nodes.append(self.view)
            self.value = results[place] or self.value
        return self.value

    def write(self, value: Value, nodes: list[Node], source: str) -> None:
        if self.base is None or self.view is None:
            self.value = value
            return
        old = self.base.read(nodes)
        op, *arguments = _inverse(self.view, self._place(self.view), old, value, source)
        nodes.append(Node(op, tuple(arguments), {}, (new := replace(old),), source))
        self.base.write(new, nodes, source)

    def _place(self, view: Node) -> int:
        return view.results.index(self.value)


def _another(value: Value | None) -> Value | None:
    return value and replace(value)


def _inverse(view: Node, place: int, base: Value, new: Value, source: str) -> tuple[Any, ...]:
    """The op that gives the base with `new` in the place of one of the view's results."""
    name, rest = view.name, view.arguments[1:]
    is_same = new.dtype is base.dtype and len(new.shape) == len(base.shape)
    if new.dtype is base.dtype and name in _RESHAPES:
        return aten.view.default, new, base.shape
    if is_same and name in ("t", "transpose"):
        return view.op, new, *rest
    if name == "permute":
        order = [axis % len(base.shape) for axis in rest[0]]
        return view.op, new, [order.index(axis) for axis in range(len(order))]
    if name in ("slice", "select", "diagonal"):
        return getattr(aten, f"{name}_scatter").default, base, new, *rest
    if name == "unbind":
        return aten.select_scatter.default, base, new, rest[0] if rest else 0, place
    if name in _PIECES:
        axis = rest[1] if rest[1:] else 0
        start = sum(piece.shape[axis] for piece in view.results[:place] if piece is not None)
        return aten.slice_scatter.default, base, new, axis, start, start + new.shape[axis]
    raise CaptureError(
        f"{source} writes through a view made by {name}, which cannot be captured; "
        "clone the view, or compute the result out of place"
    )
