"""The entries of Python's objects as they were before a call, and what the call made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

from shardfuse.frontend.pytorch.state.access import ATOMS, MISSING, Access, can_be_symbol
from shardfuse.frontend.pytorch.state.guard import Entry, Guard, Node, Table

# Takes a number's path, its value and its place. Returns what the function is to read instead.
Substitute = Callable[[str, float, int], Any]


class Write(NamedTuple):
    """The entries of a table that the function changed, or else all that it left there."""

    table: Table
    keys: tuple[Any, ...]

    @property
    def paths(self) -> set[str]:
        own = set(map(self.table.path_to, self.keys))
        return own | {self.table.path} if self.table.is_refilled else own

    def apply(self, objects: Sequence[Any], values: Sequence[Any]) -> None:
        access, holder = self.table.access, objects[self.table.number]
        entries = dict(zip(self.keys, values, strict=True))
        if self.table.is_refilled and access.refill is not None:
            access.refill(holder, entries)
        elif access.put is not None:
            for key, value in entries.items():
                access.put(holder, key, value)


class Snapshot:
    def __init__(self, substitute: Substitute) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}  # by id
        self.before: dict[Table, dict[Any, Any]] = {}
        self.attribute_names: set[str] = set()  # that the function has looked up, on any object
        self._substitute = substitute
        self._nodes: list[Node] = []
        self._checks: list[Table | Entry] = []
        self._tables: dict[tuple[int, Access], Table] = {}
        self._substitutes: dict[tuple[Table, Any], Any] = {}

    def note(self, value: Any, path: str) -> None:
        if id(value) not in self.numbers:
            self.numbers[id(value)] = self._add(value, path)

    def pin(self, value: Any, path: str = "") -> None:
        """No other object can take its place."""
        self.note(value, path)
        self._nodes[self.numbers[id(value)]].pinned = value

    def path_of(self, value: Any) -> str | None:
        return self._nodes[self.numbers[id(value)]].path if id(value) in self.numbers else None

    def table(self, value: Any, access: Access, spelling: str, path: str | None = None) -> Table:
        if (key := (number := self.numbers[id(value)], access)) not in self._tables:
            path = self._nodes[number].path if path is None else path
            self._tables[key] = table = Table(number, access, path, spelling)
            self.before[table] = access.entries(value)
            self._checks.append(table)
        return self._tables[key]

    def entry(self, table: Table, key: Any) -> Any:
        """Guards it, and returns what it held before the call."""
        value = self.before[table].get(key, MISSING)
        if key in table.keys:
            return value
        table.keys.add(key)
        number, path, put = None, table.path_to(key), table.access.put
        if not isinstance(value, ATOMS):
            self.note(value, path)
            number = self.numbers[id(value)]
        elif can_be_symbol(value) and put is not None:
            symbol = self._substitute(path, value, len(self._nodes))
            if symbol is not value:
                number, self._substitutes[table, key] = self._add(value, path), symbol
                put(self.objects[table.number], key, symbol)
        self._checks.append(Entry(table, key, number, value if number is None else None))
        return value

    def count_checks(self) -> int:
        return len(self._checks)

    def writes(self) -> Iterator[tuple[Write, list[Any]]]:
        """Each with the values that it wrote."""
        for table in self.before:
            if table.access.put is None and table.access.refill is None:
                continue
            now = table.access.entries(holder := self.objects[table.number])
            keys = self._changed_keys(table, now)
            if table.is_refilled and (keys or table.access.outline(holder) != table.outline):
                yield Write(table, tuple(now)), list(now.values())
            elif keys:
                yield Write(table, tuple(keys)), [now.get(key, MISSING) for key in keys]

    def restore(self) -> Guard:
        """Undoes every write, and returns the guard of what is then there."""
        undone = [
            Write(write.table, tuple(self.before[write.table]))
            if write.table.is_refilled
            else write
            for write, _ in self.writes()
        ]
        for write in undone:
            before = self.before[write.table]
            write.apply(self.objects, [before.get(key, MISSING) for key in write.keys])
        for table, key in self._substitutes:
            assert table.access.put is not None
            table.access.put(self.objects[table.number], key, self.before[table][key])
        for table, before in self.before.items():
            if table.present is not None:
                table.present = frozenset(self.attribute_names.intersection(before))
        return Guard(self._nodes, self._checks, self.attribute_names)

    def _add(self, value: Any, path: str) -> int:
        self.objects.append(value)
        self._nodes.append(Node(path, type(value)))
        return len(self._nodes) - 1

    def _changed_keys(self, table: Table, now: dict[Any, Any]) -> list[Any]:
        """Other threads may change the entries that the function does not name."""
        before = self.before[table]
        if not self._substitutes and _are_identical(before, now):
            return []
        if "__path__" in now:  # an import adds to its package, for good
            before |= {key: x for key, x in now.items() if issubclass(type(x), ModuleType)}
        named = self.attribute_names if table.present is not None else ()
        used = (key for key in before | now if key in table.keys or key in named)
        left = {key: self._substitutes.get((table, key), before.get(key, MISSING)) for key in used}
        return [key for key, old in left.items() if now.get(key, MISSING) is not old]


def _are_identical(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b)) and all(map(is_, a.values(), b.values()))
