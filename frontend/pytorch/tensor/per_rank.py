"""What belongs to a rank, whichever thread works for it.

Simulated ranks are threads of one process, and a GPU's backward runs on a thread of autograd's.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from shardfuse.frontend.pytorch.torch_private import context_of_backward_caller
from shardfuse.launch.communicator import STAND_IN

State = TypeVar("State")
Backward = Callable[..., Any]


class PerRank(Generic[State]):
    """One state for each communicator. Asking for it connects no ranks."""

    def __init__(self, make: Callable[[], State]) -> None:
        self._make = make
        self._of_process = make()

    def own(self) -> State:
        if (simulated := STAND_IN.get()) is None:
            return self._of_process
        # The state refers to its communicator, so a weak key here would never let go of either.
        states: dict[object, State] = vars(simulated).setdefault("_states", {})
        if self not in states:
            states[self] = self._make()
        return states[self]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerRank, (self._make,)  # a copy starts afresh


def note_caller(node: Any) -> None:
    """For the forward of an autograd Function whose backward runs `in_callers_context`."""
    node.forward_context, node.forward_thread = contextvars.copy_context(), threading.get_ident()


def in_callers_context(backward: Backward) -> Backward:
    """Runs as the forward's rank, and with the context variables of whoever asked for gradients.

    If there are none, or torch does not hand them to autograd's threads, the forward's serve.
    """

    @functools.wraps(backward)
    def run(node: Any, *gradients: Any) -> Any:
        context = _callers_context(node).copy()  # one context is not entered twice at once
        context.run(STAND_IN.set, node.forward_context.get(STAND_IN))
        return context.run(backward, node, *gradients)

    return run


def _callers_context(node: Any) -> contextvars.Context:
    if threading.get_ident() == node.forward_thread:
        return contextvars.copy_context()
    context: contextvars.Context = context_of_backward_caller() or node.forward_context
    return context
