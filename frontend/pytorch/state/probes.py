"""Checks that entries are as they were: thousands in compiled loops, and a few in one lambda."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from operator import call, is_
from typing import Any

from shardfuse.frontend.pytorch.state.access import MISSING

Probe = Callable[[], bool]
# Below this many checks with one function, a loop of their own costs more than it saves.
_MANY = 16
# A probe raises these if it compares tensors, as a dict's keys, or reads an empty cell.
PROBE_ERRORS = (RuntimeError, ValueError)


def all_pass(probes: Iterable[Probe]) -> bool:
    try:
        return all(map(call, probes))
    except PROBE_ERRORS:
        return False


def probes_for(entries: Sequence[Sequence[Any]], tables: Sequence[Sequence[Any]]) -> list[Probe]:
    """An entry is a getter, an object, a key, and the very value that must be there.

    A table is a function and an object, of which that must give what it gives now.
    """
    outlines = [(_cheapest(outline, holder), holder) for outline, holder in tables]
    many_entries, few_entries = _grouped(entries)
    many_tables, few_tables = _grouped([(f, holder, f(holder)) for f, holder in outlines])
    probes = [_outlines_probe(*group) for group in many_tables]
    probes += (_entries_probe(*group) for group in many_entries)
    if few_entries or few_tables:
        probes.append(_inline(len(few_tables), len(few_entries))(*chain(*few_tables, *few_entries)))
    return probes


def size_and_last_key(holder: dict[Any, Any]) -> tuple[int, Any]:
    """It shows whether a key was added, as that comes last, even if another was deleted."""
    return len(holder), next(reversed(holder), None)


def _cheapest(outline: Any, holder: Any) -> Any:
    is_container = outline in (tuple, len, frozenset, size_and_last_key)
    return bool if is_container and not holder else outline  # most dicts of hooks are empty


def _grouped(rows: Sequence[Sequence[Any]]) -> tuple[list[list[Any]], list[Sequence[Any]]]:
    """Each row starts with a function. Returns each common one with its columns, and the rest."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[0]].append(row[1:])
    many = [[f, *zip(*group, strict=True)] for f, group in groups.items() if len(group) >= _MANY]
    return many, [row for row in rows if len(groups[row[0]]) < _MANY]


def _entries_probe(get: Any, holders: Any, keys: Any, values: Any) -> Probe:
    defaults = [MISSING] * len(keys)
    return lambda: all(map(is_, map(get, holders, keys, defaults), values))


def _outlines_probe(outline: Any, holders: Any, expected: Any) -> Probe:
    if outline is bool:
        return lambda: not any(holders)
    if outline is size_and_last_key:
        sizes, lasts = map(list, zip(*expected, strict=True))
        return lambda: (
            [*map(len, holders)] == sizes and [*map(next, map(reversed, holders))] == lasts
        )
    if outline is tuple:
        keys, sizes = [*chain(*expected)], [*map(len, expected)]
        return lambda: [*map(len, holders)] == sizes and [*chain.from_iterable(holders)] == keys
    return lambda: (*map(outline, holders),) == expected


@lru_cache(maxsize=256)
def _inline(tables: int, entries: int) -> Callable[..., Probe]:
    """Takes the parts of so many rows. The text holds nothing of the user's."""
    names = [f"f{n}, t{n}, o{n}" for n in range(tables)]
    names += (f"g{n}, h{n}, k{n}, v{n}" for n in range(entries))
    tests = [f"f{n}(t{n}) == o{n}" for n in range(tables)]
    tests += (f"g{n}(h{n}, k{n}, MISSING) is v{n}" for n in range(entries))
    made: Callable[..., Probe] = eval(f"lambda {', '.join(names)}: lambda: {' and '.join(tests)}")
    return made
