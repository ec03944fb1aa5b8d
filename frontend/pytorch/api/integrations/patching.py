"""The one place where another library's classes are changed.

accelerate's switch against DDP turns its autocast off too, and Trainer's switch for sharded models
forbids checkpoints. So a few methods are wrapped. For other models, each only calls the stock one.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Stock = Callable[..., Any]
# Each takes the stock method, bound, then the object, then the caller's arguments.
Methods = dict[str, Callable[..., Any]]
_PATCHED: set[str] = set()
_LOCK = threading.Lock()


def patch_when_imported(module: str, name: str, methods: Methods) -> None:
    """Importing it here would take seconds, and most programs never do."""
    with _LOCK:
        if module not in _PATCHED:
            _PATCHED.add(module)
            patch = partial(_patch, name, methods)
            if module in sys.modules:
                patch(sys.modules[module])
            else:
                sys.meta_path.insert(0, _Finder(module, patch))


def _patch(name: str, methods: Methods, module: ModuleType) -> None:
    kind = getattr(module, name)
    for method, own in methods.items():
        if hasattr(kind, method):  # another release may lack one, and must still be imported
            setattr(kind, method, _wrapped(getattr(kind, method), own))


def _wrapped(stock: Any, own: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def method(self: object, /, *arguments: Any, **named: Any) -> Any:
        return own(stock.__get__(self), self, *arguments, **named)

    return method


class _Finder:
    """Finds one module as the other finders do, and is told once that has run."""

    def __init__(self, name: str, after: Callable[[ModuleType], None]) -> None:
        self._name, self._after = name, after

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        specs = (x.find_spec(name, path, target) for x in sys.meta_path if x is not self)
        if (spec := next(filter(None, specs), None)) is not None:
            loader: Any = spec.loader
            loader.exec_module = partial(self._run, loader.exec_module)
        return spec

    def _run(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        if module.__name__ == self._name:  # a loader may serve many modules
            self._after(module)
