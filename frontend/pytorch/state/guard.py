"""Tells whether Python's state is as a capture found it, and what differs if it is not.

The state is a graph of objects. Another graph *matches* it if it has the same shape, classes and
atoms, so a replaced tensor or an equal new dict needs no new capture. The guard is then *bound* to
those objects, and a warm call only checks that each entry still holds the very same one.
The few entries that are replaced from call to call are *restless*, and only they are matched again.
"""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any, NamedTuple

from shardfuse.frontend.pytorch.state.access import (
    ATOMS,
    DICT,
    MISSING,
    Access,
    can_be_symbol,
    is_same_atom,
)
from shardfuse.frontend.pytorch.state.probes import Probe, all_pass, probes_for, size_and_last_key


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
    def is_open(self) -> bool:
        """Whether a key that is added may matter."""
        return self.outline is not MISSING or self.present is not None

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
    number: type | None = None  # float, int or torch.Size, if it can become an input
    is_atom: bool = False


class _Match(NamedTuple):
    changes: list[Change]
    # For each check that passed, its object, and the entry's value or the table's outline.
    seen: dict[int, tuple[Any, Any]]


class Guard:
    def __init__(
        self, nodes: Sequence[Node], checks: Sequence[Table | Entry], names: Collection[str]
    ) -> None:
        """Node 0 is the tuple of roots. `names` are the attributes that the function named."""
        self.nodes, self._checks, self._names = nodes, checks, frozenset(names)
        self._restless_checks: list[int] = []
        self._restless_nodes: set[int] = set()
        self.release()

    def release(self) -> None:
        """Lets go of the objects, which may be large."""
        self.objects: list[Any] = []
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._probes: list[Probe] = []
        self._restless_probes: list[Probe] = []

    @property
    def probes(self) -> list[Probe]:
        """They pass while nothing changes among the objects that it is now bound to."""
        return [*self._probes, *self._restless_probes]

    def follows(self, roots: Sequence[Any]) -> bool:
        """Whether only restless entries have changed, if any, and still match. It is quick."""
        if not self.objects or not all_pass(self._probes):
            return False
        if all_pass(self._restless_probes) and all(map(is_, roots, self.objects[0])):
            return True
        objects = [tuple(roots), *self.objects[1:]]
        for number in self._restless_nodes:
            objects[number] = MISSING
        changes, seen = self._match(self._restless_checks, objects)
        if not changes:
            self.objects, self._restless_probes = objects, self._probes_of(seen)
            self._seen |= seen
        return not changes

    def bind(self, roots: Sequence[Any]) -> list[Change]:
        """Returns what does not match. If nothing, it is bound to these roots' objects."""
        objects = [tuple(roots), *(node.pinned for node in self.nodes[1:])]
        changes, seen = self._match(range(len(self._checks)), objects)
        if changes:
            if not all(change.is_atom for change in changes):  # a flag may soon be set back
                self.release()
            return changes
        pairs = enumerate(zip(self.objects, objects, strict=False))
        self._restless_nodes.update(n for n, (old, new) in pairs if n and old is not new)
        restless = {*self._restless_checks, *(n for n in seen if self._has_moved(n, *seen[n]))}
        self.objects, self._seen, self._restless_checks = objects, seen, sorted(restless)
        self._probes = self._probes_of({n: x for n, x in seen.items() if n not in restless})
        self._restless_probes = self._probes_of({n: seen[n] for n in restless})
        return []

    def probes_from(self, first: int) -> list[Probe]:
        """Of the entries that were first read after so many checks, as they are now."""
        places = range(first, len(self._checks))
        return self._probes_of({n: self._seen[n] for n in places if type(self._checks[n]) is Entry})

    def _has_moved(self, place: int, holder: Any, found: Any) -> bool:
        check, (old_holder, old) = self._checks[place], self._seen.get(place, (holder, found))
        is_table = isinstance(check, Table)
        if _table_of(check).number == 0 or old_holder is not holder:
            return True
        return not _is_equal(old, found) if is_table else old is not found

    def _match(self, places: Iterable[int], objects: list[Any]) -> _Match:
        """Fills in the objects that are MISSING."""
        match = _Match([], {})
        failed: set[Table] = set()
        for place in places:
            table = _table_of(check := self._checks[place])
            if (holder := objects[table.number]) is MISSING or table in failed:
                continue
            if isinstance(check, Table):
                found = table.access.outline(holder) if table.is_open else None
                change = self._outline_change(table, holder, found)
                failed.update([table] if change else ())
            else:
                found = _read(table.access, holder, check.key)
                change = self._entry_change(check, found, objects)
            if change:
                match.changes.append(change)
            else:
                match.seen[place] = holder, found
        return match if match.changes else match._replace(changes=self._merged(objects))

    def _probes_of(self, seen: Mapping[int, tuple[Any, Any]]) -> list[Probe]:
        entries, tables = [], []
        for place, (holder, found) in seen.items():
            access = (table := _table_of(check := self._checks[place])).access
            if access.can_change and isinstance(check, Entry):
                entries.append((access.get, holder, check.key, found))
            elif access.can_change and found is not None:
                is_by_name = access is DICT and table.outline is MISSING
                tables.append((size_and_last_key if is_by_name else access.outline, holder))
        return probes_for(entries, tables)

    def _outline_change(self, table: Table, holder: Any, outline: Any) -> Change | None:
        if table.outline is not MISSING:
            is_same = _is_equal(outline, table.outline)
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
            path, kind = entry.table.path_to(entry.key), type(value)
            text = f"{path} was {reprlib.repr(entry.atom)}, and is now {_shown(value)}"
            is_number = type(entry.atom) is kind and (kind is int or issubclass(kind, float))
            return Change(path, text, kind if is_number else None, is_atom=True)
        if (known := objects[entry.number]) is not MISSING:
            if known is value:
                return None
        elif type(value) is self.nodes[entry.number].kind and _can_be_node(value):
            objects[entry.number] = value
            return None
        path = entry.table.path_to(entry.key)
        return Change(path, f"{path} was replaced by {_shown(value)}")

    def _merged(self, objects: Sequence[Any]) -> list[Change]:
        """Two objects that are now one."""
        first: dict[int, Node] = {}
        if len(set(map(id, objects))) == len(objects):
            return []
        for node, held in zip(self.nodes, objects, strict=True):
            other = first.setdefault(id(held), node)
            if other is not node and not isinstance(held, int | float | tuple):
                return [Change(node.path, f"{node.path} is now the same object as {other.path}")]
        return []


def _table_of(check: Table | Entry) -> Table:
    return check if isinstance(check, Table) else check.table


def _is_equal(outline: Any, other: Any) -> bool:
    return all_pass([lambda: outline == other])


def _read(access: Access, holder: Any, key: Any) -> Any:
    try:
        return access.get(holder, key, MISSING)
    except ValueError:  # an empty cell
        return MISSING


def _can_be_node(value: Any) -> bool:
    """A number is a node only if it is an input."""
    return not isinstance(value, ATOMS) or can_be_symbol(value)


def _shown(value: Any) -> str:
    return reprlib.repr(value) if isinstance(value, ATOMS) else f"another {type(value).__name__}"
