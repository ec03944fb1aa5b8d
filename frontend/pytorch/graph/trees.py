"""Takes arguments and results apart into leaves (tensors and floats) and a hashable structure.

Beside torch's pytrees it opens plain objects, such as a KV cache, by their attributes.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from shardfuse.frontend.pytorch.torch_private import SUPPORTED_NODES, get_node_type

_LEAVES = (torch.Tensor, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_ATOMS = frozenset((bool, int, str, type(None), torch.dtype, torch.device))


class Structure(NamedTuple):
    role: str  # leaf, tensors, constant, sequence, node, object, or same (an object met before)
    kind: Any = None
    context: Any = None
    children: tuple[Structure, ...] = ()


_LEAF = Structure("leaf")


class Tensors(list[Any]):
    """A list that is known to hold nothing else, so it need not be looked through."""


class _Unhashable:
    """Compares by value all the same."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unhashable) and (self.value == other.value) is True


class Flattener:
    """`objects` are known already, so that only a reference to one is recorded."""

    def __init__(self, objects: Sequence[object] = ()) -> None:
        self.leaves: list[Any] = []
        self.objects = list(objects)
        # The positions of the leaves that are inside an object.
        self.inner: set[int] = set()

    def flatten(self, tree: Any) -> Structure:
        kind: Any = type(tree)
        if isinstance(tree, _LEAVES):
            self.leaves.append(tree)
            return _LEAF
        if kind in _ATOMS:
            return Structure("constant", kind, tree)
        if kind is Tensors:
            self.leaves += tree
            return Structure("tensors", None, len(tree))
        if kind in (tuple, list, torch.Size):
            return Structure("sequence", kind, None, tuple(map(self.flatten, tree)))
        if (node := SUPPORTED_NODES.get(get_node_type(tree))) is not None:
            children, context = node.flatten_fn(tree)
            return Structure("node", node.type, _keyed(context), tuple(map(self.flatten, children)))
        is_plain = kind.__new__ is object.__new__ or kind is SimpleNamespace
        if not is_plain or not hasattr(tree, "__dict__") or callable(tree):
            return Structure("constant", kind, _keyed(tree))
        for number, known in enumerate(self.objects):
            if known is tree:
                return Structure("same", None, number)
        self.objects.append(tree)
        return self.attributes(tree)

    def attributes(self, holder: object) -> Structure:
        first = len(self.leaves)
        children = tuple(map(self.flatten, vars(holder).values()))
        self.inner.update(range(first, len(self.leaves)))
        return Structure("object", type(holder), tuple(vars(holder)), children)


def rebuild(structure: Structure, leaves: Iterator[Any], objects: list[object]) -> Any:
    """Adds the objects that it makes to `objects`, in the order that a Flattener meets them."""
    role, kind, context, children = structure
    if role == "leaf":
        return next(leaves)
    if role == "tensors":
        return [next(leaves) for _ in range(context)]
    if role == "same":
        return objects[context]
    if role == "object":
        objects.append(made := kind.__new__(kind))
        refill(made, structure, leaves, objects)
        return made
    context = context.value if isinstance(context, _Unhashable) else context
    if role == "constant":
        return context
    items = [rebuild(child, leaves, objects) for child in children]
    if role == "sequence":
        return kind(items)
    return SUPPORTED_NODES[kind].unflatten_fn(items, context)


def refill(
    holder: object, structure: Structure, leaves: Iterator[Any], objects: list[object]
) -> None:
    values = [rebuild(child, leaves, objects) for child in structure.children]
    vars(holder).clear()
    vars(holder).update(zip(structure.context, values, strict=True))


def _keyed(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return _Unhashable(value.copy() if isinstance(value, list | set) else value)
    return value
