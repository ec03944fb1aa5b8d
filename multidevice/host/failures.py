"""Makes an error that one rank meets in its own shard the error of every rank.

A rank whose step fails goes on with zeros for that step's results, so that no other rank is left
waiting for it. At a Verdict the ranks then learn, in one tally, whether any has failed.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from shardfuse.errors import CommunicationError
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.flight_recorder import CallRecord

_VERDICT = CallRecord(lambda: "at the check of whether a call has failed on any rank")


class Failures:
    """Those of the call that one rank's program is in."""

    def __init__(self) -> None:
        self.met: list[Exception] = []

    def deferring(self, step: Callable[..., Any], instead: Callable[[], Any]) -> Callable[..., Any]:
        def deferred(*arguments: object) -> Any:
            try:
                return step(*arguments)
            except Exception as error:
                self.met.append(error)
                return instead()

        return deferred

    def verdict(self, job: Communicator) -> Callable[..., None]:
        """The result takes the waits of the collectives in flight, which end before it raises."""
        agrees = job.control.agrees

        def decide(*in_flight: Callable[[], object]) -> None:
            if not agrees(1 if self.met else 0, _VERDICT):
                for wait in in_flight:
                    wait()
                raise self._agreed_error(job)

        return decide

    def _agreed_error(self, job: Communicator) -> Exception:
        """The lowest rank's, as ranks that raise different classes would take different paths."""
        own, self.met[:] = next(iter(self.met), None), []
        described = [] if own is None else [type(own).__module__, type(own).__name__, str(own)]
        messages = job.control.explain(json.dumps(described), _VERDICT.describe)
        if not all(message.startswith("[") for message in messages):
            return CommunicationError("the ranks are out of step; make the same calls on each")
        rank, first = next((n, x) for n, x in enumerate(map(json.loads, messages)) if x)
        return own if own is not None and first == described else _rebuilt(first, rank)


def _rebuilt(described: Sequence[str], rank: int) -> Exception:
    module, name, text = described
    kind = getattr(sys.modules.get(module), name, None)
    if not isinstance(kind, type) or not issubclass(kind, Exception):
        kind = RuntimeError
    error = kind.__new__(kind)  # its constructor may take anything
    error.args = (text,)
    error.add_note(f"Rank {rank} met this error in its part of the call.")
    return error
