"""Checks that thousands of entries are as they were, in a few loops that never enter Python."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import call, is_
from typing import Any

from shardfuse.frontend.pytorch.state.access import MISSING

Probe = Callable[[], bool]
# Below this many calls of one function, a loop of its own costs more than it saves.
_MANY = 32


def all_pass(probes: Iterable[Probe]) -> bool:
    try:
        return all(map(call, probes))
    except (RuntimeError, ValueError):  # tensors were compared, as keys; or a cell is empty
        return False


def entry_probes(entries: Iterable[tuple[Any, Any, Any, Any]]) -> Iterator[Probe]:
    """Each entry is a getter, an object, a key, and the very value that must be there."""
    rows = [(get, holder, key, MISSING, value) for get, holder, key, value in entries]
    return (_identical(function, *columns) for function, columns in _grouped(rows))


def outline_probes(tables: Sequence[tuple[Any, Any]]) -> Iterator[Probe]:
    """Each table is a function and an object, of which that must give what it gives now."""
    empty, dicts, others = [], [], []
    for outline, holder in tables:
        if outline in (tuple, len, frozenset) and not holder:  # as most dicts of hooks are
            empty.append(holder)
        elif outline is tuple and "__spec__" not in holder:
            dicts.append(holder)
        else:  # a module's namespace is long, and only grows
            others.append((len if outline is tuple else outline, holder))
    if empty:
        yield lambda: not any(empty)
    if dicts:
        keys, sizes = [*chain(*dicts)], [*map(len, dicts)]
        yield lambda: [*map(len, dicts)] == sizes and [*chain.from_iterable(dicts)] == keys
    yield from (_equal(function, *columns) for function, columns in _grouped(others))


def _grouped(rows: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, Iterable[Sequence[Any]]]]:
    """Each row is a function and its arguments. Gives functions with columns of arguments."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[0]].append(row)
    if few := [row for group in groups.values() if len(group) < _MANY for row in group]:
        yield call, zip(*few, strict=True)
    for function, group in groups.items():
        if len(group) >= _MANY:
            yield function, [*zip(*group, strict=True)][1:]


def _identical(function: Any, *columns: Sequence[Any]) -> Probe:
    *arguments, values = columns
    return lambda: all(map(is_, map(function, *arguments), values))


def _equal(function: Any, *arguments: Sequence[Any]) -> Probe:
    expected = [*map(function, *arguments)]
    return lambda: [*map(function, *arguments)] == expected
