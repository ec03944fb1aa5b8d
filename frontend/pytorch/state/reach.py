"""Finds the objects that existed before a call, as far as the function can have reached them.

Each entry is noted just before the function uses it. An object *escapes* when the function gets
hold of it. From then on, all the items of a container count as used, and so does any attribute
whose name the function looks up, on whichever object. That errs on the side of guarding too much.
"""

from __future__ import annotations

import copyreg
import functools
import sys
import threading
import weakref
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch

from shardfuse.frontend.pytorch.state import access
from shardfuse.frontend.pytorch.state.access import ATOMS, MISSING, Access, constant_fields, fields
from shardfuse.frontend.pytorch.state.bytecode import Chain, Scope
from shardfuse.frontend.pytorch.state.guard import Table
from shardfuse.frontend.pytorch.state.libraries import (
    FLAGS,
    for_each_class,
    impurity,
    is_native,
    is_standard,
    is_trusted,
)
from shardfuse.frontend.pytorch.state.snapshot import Snapshot
from shardfuse.frontend.pytorch.torch_private import MODULE_TABLES

# How an entry's path is spelled, from its table's path and its key.
_ATTRIBUTE, _ITEM, _SAME, _BARE = "{0}.{1}", "{0}[{1!r}]", "{0}", "{1}"
_CONTAINERS: dict[Any, tuple[Access, str]] = {
    dict: (access.DICT, _ITEM),
    MappingProxyType: (access.READ_ONLY_DICT, _ITEM),
    tuple: (access.TUPLE, _ITEM),
    list | deque: (access.LIST, _ITEM),
    set | frozenset: (access.SET, _ITEM),
    bytearray | array: (access.BUFFER, _SAME),
    ContextVar: (access.CONTEXT_VARIABLE, _SAME),
    weakref.ref: (access.CALL, _SAME),
    MethodType: (constant_fields("__self__", "__func__"), _SAME),
    staticmethod | classmethod: (constant_fields("__func__"), _SAME),
    property: (constant_fields("fget", "fset"), _SAME),
    functools.partial: (constant_fields("func", "args", "keywords"), _ATTRIBUTE),
    slice: (constant_fields("start", "stop", "step"), _ATTRIBUTE),
}
_FUNCTION = fields("__code__", "__defaults__", "__kwdefaults__")
_CLOSURE, _CELL = constant_fields("__closure__"), fields("cell_contents")
_ATTRIBUTES, _THREADS_ATTRIBUTES = constant_fields("__dict__"), fields("__dict__")


class Unrepeatable(BaseException):
    """The function is about to do what a capture cannot. Its own `except` must not catch this."""


class Reach:
    def __init__(self, snapshot: Snapshot) -> None:
        # That of the functions behind a `functools.cache`, which run once in eager torch too.
        self.cached_code: set[CodeType] = set()
        self._snapshot = snapshot
        self._escaped: set[int] = set()
        # For each name: the chains that have followed it, and the entries that go by it.
        self._chains: dict[tuple[Scope, str], set[Chain | None]] = defaultdict(set)
        self._named: dict[tuple[Scope, str], list[tuple[Table, Any]]] = defaultdict(list)
        self._queue: deque[tuple[Table, Any, Chain | None]] = deque()

    def start_at(self, roots: Sequence[Any]) -> None:
        self._snapshot.note(roots := tuple(roots), "roots")
        for root in roots:
            self._snapshot.note(root, "self" if type(root) is MethodType else type(root).__name__)
        for name in ("forward", "backward", "setup_context"):  # torch looks these up unseen
            self.use_name(Scope.ATTRIBUTE, name, ())
        self._use_whole(self._snapshot.table(roots, access.TUPLE, _ITEM))
        self._settle()

    def use_name(self, scope: Scope, name: str, chain: Chain | None) -> None:
        """An attribute of any object that has escaped, or a variable of any such closure."""
        if scope is Scope.ATTRIBUTE:
            self._snapshot.attribute_names.add(name)
        if chain not in (chains := self._chains[scope, name]):
            chains.add(chain)
            self._queue += ((table, key, chain) for table, key in self._named[scope, name])
            self._settle()

    def use_global(self, namespace: dict[str, Any], name: str, chain: Chain | None) -> None:
        self._snapshot.pin(namespace)
        self._queue.append((self._snapshot.table(namespace, access.DICT, _BARE), name, chain))
        self._settle()

    def use_constant(self, value: Any, path: str, chain: Chain = ()) -> None:
        """An object that is found in no entry, as an imported module or a builtin is."""
        self._follow_constant(value, path, chain)
        self._settle()

    def use_flag(self, getter: Callable[[], Any], path: str) -> None:
        self._snapshot.pin(getter, path)
        self._snapshot.entry(self._snapshot.table(getter, access.CALL, "{0}()"), "()")

    def use_all_attributes(self, value: Any) -> None:
        if id(value) in self._snapshot.numbers:
            self._use_all_attributes(value)
            self._settle()

    def _settle(self) -> None:
        while self._queue:
            table, key, chain = self._queue.popleft()
            value = self._snapshot.entry(table, key)
            if chain is not None and not isinstance(value, ATOMS):
                self._follow(value, chain)

    def _follow(self, value: Any, chain: Chain) -> None:
        """A dict or a module does not escape if the function only takes one entry from it."""
        snapshot, kind = self._snapshot, type(value)
        is_item, key = chain[0] if chain else (True, "")
        if is_item and chain and kind is dict and not _is_registry(value):
            self._queue.append((snapshot.table(value, access.DICT, _ITEM), key, chain[1:]))
        elif is_item:
            self._escape(value)
        elif key == "__dict__":
            self._use_all_attributes(value)
        elif kind.__module__.startswith("torch.backends"):  # its flags are properties
            snapshot.pin(value)
            self._queue.append((snapshot.table(value, fields(key), _ATTRIBUTE), key, chain[1:]))
        elif issubclass(kind, ModuleType):
            self._follow_module(value, key, chain[1:])
        else:
            self._escape(value)

    def _follow_module(self, module: ModuleType, name: str, chain: Chain) -> None:
        snapshot, found = self._snapshot, getattr(module, name, MISSING)  # which may import it
        snapshot.pin(module)
        if name not in vars(module):
            self._follow_constant(found, f"{module.__name__}.{name}", chain)
            return
        snapshot.pin(vars(module), module.__name__)
        table = snapshot.table(vars(module), access.DICT, _ATTRIBUTE)
        if name not in table.keys:
            snapshot.before[table].setdefault(name, found)
        self._queue.append((table, name, chain))

    def _follow_constant(self, value: Any, path: str, chain: Chain = ()) -> None:
        if not isinstance(value, ATOMS):
            self._snapshot.pin(value, path)
            self._follow(value, chain)

    def _escape(self, value: Any) -> None:
        if id(value) in self._escaped:
            return
        self._escaped.add(id(value))
        snapshot, kind = self._snapshot, type(value)
        if cause := impurity(value):
            raise Unrepeatable(f"uses {cause}")
        if any(value is flag for flag in FLAGS):
            self.use_flag(value, "")
        elif kind is FunctionType:
            self._open_function(value)
        elif issubclass(kind, type):
            self._open_class(value)
        elif not _is_registry(value) and (container := _container_access(kind)):
            self._use_whole(snapshot.table(value, *container))
            if not is_native(kind):
                self._open_instance(value)
        elif _is_sealed(kind):
            self._open_sealed(value)
        else:
            self._open_instance(value)

    def _use_whole(self, table: Table) -> None:
        if table.outline is not MISSING:
            return
        before, holder = self._snapshot.before[table], self._snapshot.objects[table.number]
        # An object's dict may have been written to by name already.
        table.outline = (
            tuple(before) if table.access is access.DICT else table.access.outline(holder)
        )
        if table.access not in (access.SET, access.BUFFER):
            self._queue += ((table, key, ()) for key in before)
        for key in before if table.access is not access.BUFFER else ():
            self._follow_constant(key, f"a key of {table.path}")

    def _use_by_name(self, table: Table) -> None:
        if table.present is None:
            table.present = frozenset()
            for key in self._snapshot.before[table]:
                self._name(Scope.ATTRIBUTE, key, table, key)

    def _name(self, scope: Scope, name: str, table: Table, key: Any) -> None:
        self._named[scope, name].append((table, key))
        self._queue += ((table, key, chain) for chain in self._chains.get((scope, name), ()))

    def _use_all_attributes(self, value: Any) -> None:
        self._escape(value)
        if issubclass(type(value), type):
            self._use_whole(self._snapshot.table(value, access.CLASS, _ATTRIBUTE))
        elif id(attributes := getattr(value, "__dict__", None)) in self._snapshot.numbers:
            self._use_whole(self._snapshot.table(attributes, access.DICT, _ATTRIBUTE))

    def _part(
        self, outer: Table, key: Any, how: Access, spelling: str = _ATTRIBUTE, path: str = ""
    ) -> Table:
        """The table of an object that is only a part of another, and goes by that one's path."""
        part = self._snapshot.entry(outer, key)
        return self._snapshot.table(part, how, spelling, path or outer.path)

    def _open_function(self, function: FunctionType) -> None:
        snapshot, module = self._snapshot, function.__globals__.get("__name__")
        is_followed = not is_trusted(module) and not is_standard(module)
        if not is_followed and not function.__closure__:
            return snapshot.pin(function)
        table = snapshot.table(function, _FUNCTION, _SAME)
        snapshot.pin(snapshot.entry(table, "__code__"))
        defaults = (key for key in ("__defaults__", "__kwdefaults__") if getattr(function, key))
        self._queue += ((table, key, ()) for key in defaults if is_followed)
        if is_followed or vars(function):
            self._open_attributes(function)
        if function.__closure__:
            cells = self._part(
                snapshot.table(function, _CLOSURE, _SAME), "__closure__", access.TUPLE
            )
            for place, name in enumerate(function.__code__.co_freevars):
                cell = self._part(cells, place, _CELL, _SAME, name)
                if is_followed:
                    self._name(Scope.CELL, name, cell, "cell_contents")
                else:  # a decorator's, whose lookups are not seen
                    self._queue.append((cell, "cell_contents", ()))

    def _open_class(self, kind: type) -> None:
        self._snapshot.pin(kind)
        for base in kind.__mro__:
            if not is_native(base) and not is_trusted(base.__module__):
                self._snapshot.pin(base)
                table = self._snapshot.table(base, access.CLASS, _ATTRIBUTE, base.__name__)
                self._use_by_name(table)
                # No lookup names a special method, though its closure may be read.
                methods = self._snapshot.before[table].items()
                self._queue += (
                    (table, key, ()) for key, x in methods if _is_special_closure(key, x)
                )

    def _open_instance(self, value: Any) -> None:
        snapshot, kind = self._snapshot, type(value)
        if issubclass(kind, ModuleType):
            snapshot.pin(value)
        elif not issubclass(kind, torch.Tensor):
            self._use_whole(snapshot.table(value, access.TYPE, _SAME))
            self._follow_constant(kind, kind.__name__)
        for slots in _slots_of(kind):
            for name in slots:
                table = snapshot.table(value, fields(*slots), _ATTRIBUTE)
                self._name(Scope.ATTRIBUTE, name, table, name)
        if hasattr(value, "__dict__"):
            table = self._open_attributes(value)
            for name in MODULE_TABLES if issubclass(kind, torch.nn.Module) else ():
                self._use_by_name(self._part(table, name, access.DICT))

    def _open_attributes(self, value: Any) -> Table:
        how = _THREADS_ATTRIBUTES if isinstance(value, threading.local) else _ATTRIBUTES
        instance = self._snapshot.table(value, how, _ATTRIBUTE)
        self._use_by_name(table := self._part(instance, "__dict__", access.DICT))
        return table

    def _open_sealed(self, value: Any) -> None:
        """It stands for itself, and for any object or function that it passes calls on to."""
        self._snapshot.pin(value)
        if type(value) in (BuiltinFunctionType, MethodWrapperType):
            if getattr(value, "__module__", None) is None:  # a method
                self._follow_constant(value.__self__, self._snapshot.path_of(value) or "")
        elif callable(wrapped := getattr(value, "__dict__", {}).get("__wrapped__")):
            table = self._snapshot.table(value, fields("__wrapped__"), _SAME)
            self._queue.append((table, "__wrapped__", ()))
            # A decorator's code is that of other functions too.
            is_own_code = type(wrapped) is FunctionType and not hasattr(wrapped, "__wrapped__")
            if is_own_code and hasattr(value, "cache_info"):
                self.cached_code.add(wrapped.__code__)


def _is_registry(value: Any) -> bool:
    """Every import may add to these, and what they hold is no state of the user's."""
    return value is sys.modules or value is copyreg.dispatch_table


@for_each_class
def _container_access(kind: type) -> tuple[Access, str] | None:
    if hasattr(kind, "__array_interface__"):
        return access.BUFFER, _SAME
    return next((how for base, how in _CONTAINERS.items() if issubclass(kind, base)), None)


@for_each_class
def _slots_of(kind: type) -> list[list[str]]:
    bases = (vars(base) for base in kind.__mro__ if not is_native(base))
    return [[key for key, x in own.items() if type(x) is MemberDescriptorType] for own in bases]


def _is_sealed(kind: type) -> bool:
    """Whether its attributes are no state of the user's."""
    if issubclass(kind, torch.Tensor | torch.nn.Module | ModuleType):
        return False
    is_namespace = kind in (SimpleNamespace, threading.local)
    return is_trusted(kind.__module__) or (is_native(kind) and not is_namespace)


def _is_special_closure(name: object, method: Any) -> bool:
    is_special = type(method) is FunctionType and str(name).startswith("__")
    return is_special and bool({*method.__code__.co_freevars} - {"__class__"})
