"""Before new sizes first move data, the ranks check that they all can, and mean the same.

A new plan takes a round through the store. New sizes for a plan that all have, such as each decoded
token brings, take none: the watchdog compares them. CPU ranks, whose hosts wait for one another
anyway, also compare them in a small all-reduce, and so can raise an error before any data moves.
"""

import hashlib
import json
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch

from shardfuse.errors import CommunicationError, InputError
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.flight_recorder import ROUND, CallRecord, Describe, WatchedTransport
from shardfuse.launch.transport import Collective, Kind, Wait
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.stack import user_lines

_MOST_SHOWN = 12
_COMPARISON = ROUND - 2  # its key in the recorder


class Agreements:
    """Those of one Fusion. `origin` is its last line."""

    def __init__(self, communicator: Communicator, origin: str) -> None:
        self._communicator, self._origin = communicator, origin
        self._rounds = WeakKeyDictionary[GlobalPlan, dict[str, int]]()  # by mode
        self._compares = False

    def announce_failure(self, error: Exception) -> None:
        text = f"{type(error).__name__}: {error}"
        purpose = f"in a call that fails: {text}"
        if self._compares:
            posted = self._post(0, lambda: purpose, is_watched=False)
            # The others may never come, and the error should not wait for them.
            waiting = threading.Thread(target=_wait_ignoring_errors, args=posted, daemon=True)
            waiting.start()
            waiting.join(None if self._communicator.is_simulated else 0)
        self._communicator.control.announce(json.dumps({"error": text}), purpose)

    def agree(
        self, plan: GlobalPlan, mode: str, facts: Sequence[str], is_on_cpu: bool
    ) -> CallRecord:
        """Raises on every rank if one has failed, or if their facts or plans differ.

        Returns what each call of these sizes notes in the recorder.
        """
        lines, origin = user_lines(sys._getframe(), most=1), self._origin

        def describe(which: str) -> str:
            kinds = list(dict.fromkeys(fact.partition(" is ")[2] for fact in facts))
            inputs = "; ".join(kinds[:_MOST_SHOWN]) + "; ..." * (len(kinds) > _MOST_SHOWN)
            return (
                f"in {which} call of the fusion that ends at {origin}, on {inputs or 'no tensors'} "
                f"(first made at {''.join(lines) or 'its start'})"
            )

        def key() -> int:
            return 1 + int(_digest([rounds[mode], *facts])[:13], 16) if mode in rounds else 0

        rounds, as_new = self._rounds.setdefault(plan, {}), partial(describe, "a new")
        if not (self._all_ranks_have(key(), as_new) if self._compares else key()):
            self._exchange({"facts": [*facts, mode], "plan": plan.fingerprint}, as_new)
            rounds[mode] = self._communicator.control.rounds
            if is_on_cpu and not self._compares and not self._communicator.is_simulated:
                self._all_ranks_have(0, as_new)  # it connects the ranks, which a failing one cannot
            self._compares = is_on_cpu
        return CallRecord(key(), partial(describe, "a repeated"))

    def _all_ranks_have(self, key: int, describe: Describe) -> bool:
        """A key of 0 never matches."""
        wait, extremes = self._post(key, describe, is_watched=True)
        wait()
        return key != 0 and extremes.tolist() == [key, -key]

    def _post(self, key: int, describe: Describe, is_watched: bool) -> tuple[Wait, torch.Tensor]:
        job, extremes = self._communicator, torch.tensor([key, -key], device="cpu")
        job.recorder.calls.append(CallRecord(_COMPARISON, describe))
        transport = job.transport(extremes.device, is_private=True)
        if is_watched:
            transport = WatchedTransport(transport, job.recorder, describe)
        greatest = Collective(Kind.all_reduce, tuple(range(job.size())), reduction="max")
        return transport.post(greatest, extremes.new_empty(0), extremes), extremes

    def _exchange(self, report: dict[str, Any], describe: Describe) -> None:
        control = self._communicator.control
        # Only digests travel, unless they differ: a model has many inputs, and a job many ranks.
        digest = json.dumps({"plan": _digest(report)})
        messages = control.exchange(digest, describe)
        if any(message != digest for message in messages):
            _raise_unless_all_planned(_parsed(messages))
            _raise_difference(_parsed(control.exchange(json.dumps(report), describe)))


def _wait_ignoring_errors(wait: Wait, held_meanwhile: torch.Tensor) -> None:
    with suppress(CommunicationError):
        wait()


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:24]


def _raise_difference(reports: Sequence[dict[str, Any]]) -> NoReturn:
    for rank, report in enumerate(reports):
        for ours, theirs in zip(reports[0]["facts"], report["facts"], strict=False):
            if ours != theirs:
                raise InputError(
                    f"the ranks disagree: on rank 0 {ours}, but on rank {rank} {theirs}. Global "
                    "shapes and dtypes must match; an axis defined as -1 must be sharded evenly, "
                    "so give an uneven one its fixed size"
                )
    rank = next(rank for rank, report in enumerate(reports) if report != reports[0])
    raise CommunicationError(
        f"rank 0 and rank {rank} planned different collectives; define the same fusion, with the "
        "same meshes and splits, on every rank (compare them with fd.explain)"
    )


def _parsed(messages: Sequence[str]) -> list[dict[str, Any]]:
    return [json.loads(message) if message.startswith("{") else {} for message in messages]


def _raise_unless_all_planned(reports: Sequence[dict[str, Any]]) -> None:
    for rank, report in enumerate(reports):
        if "error" in report:
            raise InputError(f"rank {rank} cannot make this call. {report['error']}")
    for rank, report in enumerate(reports):
        if "plan" not in report:
            place = "in another call" if report else "at a barrier"
            raise CommunicationError(
                f"rank {rank} is {place} while others run a fusion; "
                "make the same calls on every rank"
            )
