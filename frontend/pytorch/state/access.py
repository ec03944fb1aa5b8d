"""How to read and write each kind of Python object, as a table of keys and values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from numbers import Number
from types import MappingProxyType
from typing import Any, NamedTuple, TypeGuard

import torch


class Missing(Enum):
    MISSING = "missing"

    def __repr__(self) -> str:
        return self.value


MISSING = Missing.MISSING
# These cannot change, so they are compared by value.
ATOMS = (
    *(str, bytes, Number, type(None), type(...), range, Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def is_same_atom(a: Any, b: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself."""
    return a is b or (type(a) is type(b) and (a.hex() == b.hex() if type(a) is float else a == b))


def can_be_symbol(number: Any) -> TypeGuard[float]:
    """torch takes a symbolic int to be a size above 1. Kernels may index with 32 bits."""
    if isinstance(number, float):
        return math.isfinite(number)
    return type(number) is int and 1 < number < 2**31


class Access(NamedTuple):
    entries: Callable[[Any], dict[Any, Any]]
    # Takes the object, a key and a default. A warm call runs it, so the common ones are compiled.
    get: Callable[[Any, Any, Any], Any]
    # What an object must share with another, beside the values, to hold the same.
    outline: Callable[[Any], Any]
    # Takes the object, a key and a value, or MISSING to delete. None if it cannot be written.
    put: Callable[[Any, Any, Any], None] | None = None
    # Takes the object, and all its new entries.
    refill: Callable[[Any, Mapping[Any, Any]], None] | None = None
    can_change: bool = True


def no_outline(holder: Any) -> None:
    """For an object whose keys are always the same."""


def _put_item(holder: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        holder.pop(key, None)
    else:
        holder[key] = value


def _put_attribute(holder: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        delattr(holder, key)
    else:
        setattr(holder, key, value)


def _refill_dict(holder: Any, entries: Mapping[Any, Any]) -> None:
    holder.clear()
    for key, value in entries.items():  # a Counter's `update` would add
        holder[key] = value


def _refill_list(holder: Any, entries: Mapping[Any, Any]) -> None:
    holder.clear()
    holder.extend(entries.values())


def _refill_set(holder: Any, entries: Mapping[Any, Any]) -> None:
    holder.clear()
    holder.update(entries)


def _refill_buffer(holder: Any, entries: Mapping[Any, Any]) -> None:
    ((form, shape, data),) = entries
    holder[:] = memoryview(data).cast(form, shape)


def _bytes_of(holder: Any) -> Any:
    view = memoryview(holder)
    return view.format, view.shape, view.tobytes()


def _entries_of_dict(holder: Any) -> dict[Any, Any]:
    return holder.copy() if type(holder) is dict else {key: dict.get(holder, key) for key in holder}


DICT = Access(_entries_of_dict, dict.get, tuple, _put_item, _refill_dict)
READ_ONLY_DICT = Access(dict, MappingProxyType.get, tuple)
LIST = Access(
    lambda x: dict(enumerate(x)), lambda x, n, _: x[n], len, operator.setitem, _refill_list
)
TUPLE = LIST._replace(put=None, refill=None, can_change=False)
CLASS = Access(
    lambda x: dict(vars(x)), lambda x, k, d: vars(x).get(k, d), lambda x: len(vars(x)),
    _put_attribute,
)  # fmt: skip
# The keys of these are all that they hold.
SET = Access(dict.fromkeys, lambda *_: None, frozenset, None, _refill_set)
BUFFER = Access(lambda x: {_bytes_of(x): None}, lambda *_: None, _bytes_of, None, _refill_buffer)
# Its class, and nothing else.
TYPE = Access(lambda x: {}, lambda *_: None, type)
# A weak reference, or a function that returns a setting.
CALL = Access(lambda x: {"()": x()}, lambda x, *_: x(), no_outline)
CONTEXT_VARIABLE = Access(
    lambda x: {"get()": x.get(MISSING)}, lambda x, _, default: x.get(default), no_outline,
    lambda x, _, value: x.set(value),
)  # fmt: skip


@cache
def fields(*names: str) -> Access:
    """These attributes, of an object that keeps them outside any dict."""

    def entries(holder: Any) -> dict[Any, Any]:
        found = {}
        for name in names:
            with suppress(AttributeError, ValueError):  # an empty slot or cell
                found[name] = getattr(holder, name)
        return found

    return Access(entries, getattr, no_outline, _put_attribute)


def constant_fields(*names: str) -> Access:
    return fields(*names)._replace(put=None, can_change=False)
