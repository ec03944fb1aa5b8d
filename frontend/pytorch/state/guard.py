"""Tells whether Python's state is as a capture found it, and what differs if it is not.

The state is a graph of objects. Another graph *matches* it if it has the same shape, classes and
atoms, so a replaced tensor or an equal new dict needs no new capture. The guard is then *bound* to
those objects, and a warm call only checks that each entry still holds the very same one.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from operator import call, is_
from typing import Any, NamedTuple

from shardfuse.frontend.pytorch.state.access import ATOMS, MISSING, Access, is_same_atom


@dataclass(eq=False)
class Node:
    """An object. Any other of its class can take its place, unless it is pinned."""

    path: str
    kind: type
    pinned: Any = MISSING


@dataclass(eq=False)
class Table:
    """The entries of one object, of which the function may have used these."""

    number: int
    access: Access
    path: str
    spelling: str  # of an entry's path
    # If all were used, the object's outline.
    outline: Any = MISSING
    # If any attribute that the function names may have been, those of them that it has.
    present: frozenset[str] | None = None
    keys: set[Any] = field(default_factory=set)

    @property
    def is_refilled(self) -> bool:
        """Whether a write replaces all its entries, and so keeps their order."""
        return self.outline is not MISSING and self.access.refill is not None

    def path_to(self, key: Any) -> str:
        return self.spelling.format(self.path, key)


class Entry(NamedTuple):
    table: Table
    key: Any
    number: int | None  # of the object that it holds
    atom: Any = None


class Change(NamedTuple):
    path: str
    text: str
    is_number: bool = False  # a float or a size, which can become an input


class Guard:
    def __init__(
        self, nodes: Sequence[Node], checks: Sequence[Table | Entry], names: Collection[str]
    ) -> None:
        """Node 0 is the tuple of roots. `names` are the attributes that the function named."""
        self.nodes, self._checks, self._names = nodes, checks, frozenset(names)
        self.release()

    def release(self) -> None:
        """Lets go of the objects, which may be large."""
        self.objects: list[Any] = []
        self._entries: Sequence[Sequence[Any]] = ()
        self._values: Sequence[Any] = ()
        self._tables: Sequence[Sequence[Any]] = ()
        self._outlines: list[Any] = []

    def holds(self, roots: Sequence[Any]) -> bool:
        return self.is_untouched() and all(map(is_, roots, self.objects[0]))

    def is_untouched(self) -> bool:
        """Whether it is bound, and nothing at all has changed since."""
        if not self.objects:
            return False
        try:
            if self._tables and list(map(call, *self._tables)) != self._outlines:
                return False
            return not self._entries or all(map(is_, map(call, *self._entries), self._values))
        except (RuntimeError, ValueError):  # a tensor among a dict's new keys, or an empty cell
            return False

    def bind(self, roots: Sequence[Any]) -> list[Change]:
        """Returns what does not match. It is bound only if there is nothing."""
        self.release()
        objects = [tuple(roots), *(node.pinned for node in self.nodes[1:])]
        changes, entries, tables, failed = [], [], [], set()
        for check in self._checks:
            table = check if isinstance(check, Table) else check.table
            if (holder := objects[table.number]) is MISSING or table in failed:
                continue
            if isinstance(check, Table):
                if change := self._outline_change(table, holder):
                    changes.append(change)
                    failed.add(table)
                elif table.access.can_change and _has_outline(table):
                    tables.append((_cheapest_outline(table, holder), holder))
                continue
            value = _read(table.access, holder, check.key)
            if change := self._entry_change(check, value, objects):
                changes.append(change)
            elif table.access.can_change:
                entries.append((table.access.get, holder, check.key, value))
        if changes := changes or self._merged(objects):
            return changes
        self.objects, self._tables = objects, list(zip(*tables, strict=True))
        self._outlines = [outline(holder) for outline, holder in tables]
        if entries:
            *columns, self._values = zip(*entries, strict=True)
            self._entries = (*columns, [MISSING] * len(entries))
        return []

    def _outline_change(self, table: Table, holder: Any) -> Change | None:
        if table.outline is not MISSING:
            try:
                is_same = table.access.outline(holder) == table.outline
            except RuntimeError:  # tensors are compared, as keys
                is_same = False
            return None if is_same else Change(table.path, f"the contents of {table.path} changed")
        if table.present is not None:
            for key in self._names.intersection(table.access.entries(holder)) ^ table.present:
                how = "deleted" if key in table.present else "added"
                return Change(path := table.path_to(key), f"{path} was {how}")
        return None

    def _entry_change(self, entry: Entry, value: Any, objects: list[Any]) -> Change | None:
        if entry.number is None:
            if is_same_atom(entry.atom, value):
                return None
            path, is_float = entry.table.path_to(entry.key), isinstance(entry.atom, float)
            text = f"{path} was {reprlib.repr(entry.atom)}, and is now {_shown(value)}"
            return Change(path, text, is_float and isinstance(value, float))
        if (known := objects[entry.number]) is not MISSING:
            if known is value:
                return None
        elif type(value) is self.nodes[entry.number].kind and _is_finite(value):
            objects[entry.number] = value
            return None
        path = entry.table.path_to(entry.key)
        return Change(path, f"{path} was replaced by {_shown(value)}")

    def _merged(self, objects: Sequence[Any]) -> list[Change]:
        """Two objects that are now one."""
        first: dict[int, Node] = {}
        for node, held in zip(self.nodes, objects, strict=True):
            other = first.setdefault(id(held), node)
            if other is not node and not isinstance(held, float | tuple):
                return [Change(node.path, f"{node.path} is now the same object as {other.path}")]
        return []


def _has_outline(table: Table) -> bool:
    is_open = table.outline is not MISSING or table.present is not None
    return is_open and table.access.outline is not type


def _cheapest_outline(table: Table, holder: Any) -> Any:
    """Most dicts are empty, as those of hooks are. A module's namespace only grows."""
    is_counted = table.access.outline is tuple and (not holder or "__name__" in holder)
    return len if is_counted else table.access.outline


def _read(access: Access, holder: Any, key: Any) -> Any:
    try:
        return access.get(holder, key, MISSING)
    except ValueError:  # an empty cell
        return MISSING


def _is_finite(value: Any) -> bool:
    """A float is a node only if it is an input, and a symbol cannot be infinite."""
    return not isinstance(value, float) or math.isfinite(value)


def _shown(value: Any) -> str:
    return reprlib.repr(value) if isinstance(value, ATOMS) else f"another {type(value).__name__}"
