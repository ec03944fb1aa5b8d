"""Takes arguments and results apart into leaves (tensors and numbers) and a hashable structure.

Beside torch's pytrees it opens plain objects, such as a KV cache, by their attributes.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from shardfuse.frontend.pytorch.state.access import ATOMS
from shardfuse.frontend.pytorch.torch_private import SUPPORTED_NODES, get_node_type

_LEAVES = (torch.Tensor, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_COMMON_ATOMS = frozenset((bool, str, type(None), torch.dtype, torch.device))
_DICTS, _LISTS = (dict, OrderedDict, defaultdict), (list, deque)


class Structure(NamedTuple):
    # leaf, constant, sequence, dict, node, object, same (a holder met before) or held (not opened)
    role: str
    kind: Any = None
    context: Any = None
    children: tuple[Structure, ...] = ()

    @property
    def keys(self) -> Sequence[Any] | None:
        """The children's, if they have any."""
        keys = getattr(self.context, "value", self.context)
        if not isinstance(keys, list | tuple) or len(keys) != len(self.children):
            return None
        return _in_order(keys) if self.role == "dict" else keys

    @property
    def can_refill(self) -> bool:
        return self.role == "object" or self.kind in (*_DICTS, *_LISTS)


_LEAF = Structure("leaf")


class _Unhashable:
    """Compares by value all the same."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unhashable) and (self.value == other.value) is True


class Flattener:
    """A *holder* is what it opens and a function could change: a list, a dict or an object.

    It only refers to the `holders` that it is given, and to the objects whose ids `held` numbers.
    """

    def __init__(self, holders: Sequence[object] = (), held: Mapping[int, int] = {}) -> None:
        self.leaves: list[Any] = []
        self.holders = list(holders)
        # What it cannot open: functions, modules, sets and arrays, for instance.
        self.opaque: list[Any] = []
        # The positions of the leaves, and the numbers of the holders, that are inside an object.
        self.inner: set[int] = set()
        self.inner_holders: set[int] = set()
        self._numbers = {id(holder): number for number, holder in enumerate(holders)}
        self._held = held

    def flatten(self, tree: Any) -> Structure:
        kind: Any = type(tree)
        if kind in _COMMON_ATOMS:
            return Structure("constant", kind, tree)
        if id(tree) in self._held:
            return Structure("held", None, self._held[id(tree)])
        if kind is int or isinstance(tree, _LEAVES):
            self.leaves.append(tree)
            return _LEAF
        if kind is tuple or kind is torch.Size:
            return Structure("sequence", kind, None, tuple(map(self.flatten, tree)))
        if id(tree) in self._numbers:
            return Structure("same", None, self._numbers[id(tree)])
        is_plain = kind.__new__ is object.__new__ or kind is SimpleNamespace
        is_plain = is_plain and hasattr(tree, "__dict__") and not callable(tree)
        if is_plain or get_node_type(tree) in SUPPORTED_NODES:
            self._numbers[id(tree)] = len(self.holders)
            self.holders.append(tree)
            return self.contents(tree)
        if isinstance(tree, (*ATOMS, type)):
            return Structure("constant", kind, tree)
        self.opaque.append(tree)
        return Structure("held", kind, len(self.opaque) - 1)

    def contents(self, holder: Any) -> Structure:
        if type(holder) is list:
            return Structure("sequence", list, None, tuple(map(self.flatten, holder)))
        if type(holder) is dict:
            values = map(holder.get, _in_order(keys := tuple(holder)))
            return Structure("dict", dict, keys, tuple(map(self.flatten, values)))
        if (node := SUPPORTED_NODES.get(get_node_type(holder))) is not None:
            items, context = node.flatten_fn(holder)
            return Structure("node", node.type, _keyed(context), tuple(map(self.flatten, items)))
        first_leaf, first_holder = len(self.leaves), len(self.holders)
        children = tuple(map(self.flatten, vars(holder).values()))
        self.inner.update(range(first_leaf, len(self.leaves)))
        self.inner_holders.update(range(first_holder, len(self.holders)))
        return Structure("object", type(holder), tuple(vars(holder)), children)


class Builder:
    """Undoes a Flattener's work, with other leaves. It meets the holders in the same order."""

    def __init__(self, leaves: Iterator[Any], holders: Sequence[Any], held: Sequence[Any]) -> None:
        self._leaves, self.holders, self._held = leaves, list(holders), held

    def build(self, structure: Structure) -> Any:
        role, kind, context, children = structure
        if role == "leaf":
            return next(self._leaves)
        if role == "constant":
            return context
        if role in ("same", "held"):
            return (self.holders if role == "same" else self._held)[context]
        if role == "sequence" and kind is not list:
            return kind(map(self.build, children))
        number = len(self.holders)
        self.holders.append(made := None if role == "node" else kind.__new__(kind))
        if made is None:
            self.holders[number] = self._node(structure)
        else:
            self.refill(made, structure)
        return self.holders[number]

    def refill(self, holder: Any, structure: Structure) -> None:
        if structure.role == "node":
            contents = self._node(structure)
        else:
            contents = list(map(self.build, structure.children))
        if structure.role == "object":
            holder, contents = vars(holder), zip(structure.context, contents, strict=True)
        elif structure.role == "dict":
            values = dict(zip(_in_order(structure.context), contents, strict=True))
            contents = [(key, values[key]) for key in structure.context]
        holder.clear()
        (holder.update if isinstance(holder, dict) else holder.extend)(contents)

    def _node(self, structure: Structure) -> Any:
        _, kind, context, children = structure
        context = context.value if isinstance(context, _Unhashable) else context
        return SUPPORTED_NODES[kind].unflatten_fn(list(map(self.build, children)), context)


def _in_order(keys: Sequence[Any]) -> Sequence[Any]:
    """Ranks that fill a dict from a set of strings must still number its leaves alike."""
    return sorted(keys) if keys[1:] and all(type(key) is str for key in keys) else keys


def _keyed(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return _Unhashable(value.copy() if isinstance(value, list | set) else value)
    return value
