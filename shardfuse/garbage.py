"""Holds Python's cycle collector back while a first call builds its graphs.

Each full collection walks all of torch's objects and all of the graph so far, which took a third
of a first call. It also runs other code's finalizers, which a capture would take for its own.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 50_000
# About twice as many as torch and transformers have.
_OBJECTS_BETWEEN_FULL_COLLECTIONS = 2_000_000


class _Pauses:
    """Simulated ranks are threads, and the last one to leave starts the collector again."""

    def __init__(self) -> None:
        self._lock, self._count, self._was_enabled = threading.Lock(), 0, False
        self._aged = 0  # objects, since the last full collection

    @contextmanager
    def __call__(self, sweeps: bool = True) -> Iterator[None]:
        """Unless it `sweeps`, its cycles wait for a full collection, and so may hold no tensor."""
        with self._lock:
            self._was_enabled = self._was_enabled if self._count else gc.isenabled()
            self._count += 1
            gc.disable()
        try:
            yield
        finally:
            if self._count == 1 and self._was_enabled and gc.get_count()[0] > _MANY_OBJECTS:
                self._age(sweeps)
            with self._lock:
                self._count -= 1
                if not self._count and self._was_enabled:
                    gc.enable()

    def _age(self, sweeps: bool) -> None:
        """Left to itself, Python would walk a new graph once for each of its three generations."""
        self._aged += gc.get_count()[0]
        is_due = self._aged > _OBJECTS_BETWEEN_FULL_COLLECTIONS
        self._aged *= not is_due
        if is_due or sweeps:
            gc.collect(2 if is_due else 0)
        if not gc.get_freeze_count():  # what the user has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # which leaves all in the oldest generation, without a walk


collector_paused = _Pauses()
