"""Before each call moves data, the ranks check that they all can, and mean the same.

That takes one tally, which holds the ops, numbers, sizes and plan, and checksums of the replicated
inputs. It depends on no cache, so a rank that misses its own still agrees. Only if the tally fails
do the ranks go through the store, to find the cause and raise the same error.
"""

from __future__ import annotations

import itertools
import json
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from shardfuse.cache import Cache
from shardfuse.errors import CommunicationError, InputError
from shardfuse.ir.formats.serialization import checksum
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.flight_recorder import CallRecord, Describe
from shardfuse.launch.control.tally import PRIME, rank_weight
from shardfuse.multidevice.execution.arguments import Arguments
from shardfuse.multidevice.execution.listing import Listing
from shardfuse.multidevice.execution.replicas import Replica, Replicas, differ, replicas_of
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.stack import user_lines

MAX_COUNTED = 4096
_MOST_SHOWN = 12
_SAME_CALLS = "Make the same calls in the same order on every rank"
_SAME_SHAPES = (
    f"{_SAME_CALLS}, with the same global shapes and dtypes. An axis defined as -1 must be sharded "
    "evenly, so give an uneven one its fixed size"
)
_SAME_OPS = (
    f"{_SAME_CALLS}, with the same Python values and branches. Put numbers that are meant to "
    "differ in a sharded tensor"
)
_SAME_PLANS = "Give every rank the same meshes, shardings and options (compare them with explain)"
_SAME_VALUES = (
    "Give every rank the same values: seed them alike, broadcast what one rank samples or loads, "
    "and pass no uninitialized memory. If each is meant to have its own part, wrap it with "
    "from_local"
)

# What must be the same, where the user wrote it, and the remedy if it is not.
_Line = tuple[str, str, str]


@dataclass
class _History:
    """What is the same on all ranks of a job, though one alone may remake an Executor."""

    # How often they have agreed on each list of ops.
    counts: Cache[str, int] = field(default_factory=lambda: Cache(MAX_COUNTED))
    # A checksum of the numbers that were noted since the last check.
    noted: int = 0


_HISTORIES = WeakKeyDictionary[Communicator, _History]()


class Agreement:
    """On calls that differ only in their values. `describe` completes "rank 1 is ..."."""

    def __init__(
        self,
        job: Communicator,
        describe: Describe,
        facts: Sequence[str],
        listing: Listing,
        replicas: Replicas | None,
        plan: str = "",
    ) -> None:
        self._job, self._call, self._agrees = job, CallRecord(describe), job.control.agrees
        self._facts, self._listing, self._replicas, self._plan = facts, listing, replicas, plan
        self._key = int(checksum([facts, listing.digest, plan])[:16], 16) + listing.constants
        self._weight = rank_weight(job.rank(), range(job.size()))
        self._history = _history_of(job)
        has_values = replicas is not None or listing.takes_numbers
        self._fixed_share = None if has_values else self._weight * self._key % PRIME

    def check(self, inputs: Sequence[Any]) -> None:
        """Raises on every rank if one has failed, or if their calls differ."""
        if self._fixed_share is None or self._history.noted:
            self._check_values(inputs)
        elif not self._agrees(self._fixed_share, self._call):
            self._find_cause(inputs, 0, {})

    def _check_values(self, inputs: Sequence[Any]) -> None:
        listing, replicas, history = self._listing, self._replicas, self._history
        count, noted, history.noted = history.counts.get(listing.digest, 0) + 1, history.noted, 0
        share = self._weight * (self._key + listing.numbers(inputs) + noted)
        share += replicas.share(inputs, count) if replicas else 0
        if not self._agrees(share % PRIME, self._call):
            self._find_cause(inputs, noted, replicas.sketches(inputs, count) if replicas else {})
        if replicas:
            history.counts.put(listing.digest, count)

    def _find_cause(self, inputs: Sequence[Any], noted: int, sketches: dict[str, Any]) -> None:
        """Returns if the replicas differ only by rounding."""
        key = (self._key + self._listing.numbers(inputs)) % PRIME
        own = json.dumps({"key": key, "noted": noted, "sketches": sketches})
        messages = self._job.control.explain(own, self._call.describe)
        reports: list[Any] = [json.loads(x) if x.startswith("{") else {} for x in messages]
        for rank, report in enumerate(reports):
            if "error" in report:
                raise InputError(f"rank {rank} cannot make this call. {report['error']}")
        for rank, report in enumerate(reports):
            if "key" not in report:
                place = "in another call" if messages[rank] else "at a barrier"
                raise CommunicationError(
                    f"the ranks are out of step: rank {rank} is {place}, while rank "
                    f"{self._job.rank()} is {self._call.text}. {_SAME_CALLS}"
                )
        for rank, report in enumerate(reports):
            if report["key"] != reports[0]["key"]:
                self._raise_difference(inputs, rank)
            if report["noted"] != reports[0]["noted"]:
                raise InputError(
                    f"since their last call together, rank 0 and rank {rank} have given different "
                    f"numbers to ops on sharded tensors, whose results are now wrong. {_SAME_OPS}"
                )
        _compare_replicas([report["sketches"] for report in reports])

    def _raise_difference(self, inputs: Sequence[Any], other: int) -> NoReturn:
        lines: list[_Line] = [(fact, "", _SAME_SHAPES) for fact in self._facts]
        for op, source in self._listing.lines(inputs):
            lines.append((f"it runs {op}", f" at {source}", _SAME_OPS))
        lines.append((f"the collectives and layouts hash to {self._plan[:8]}", "", _SAME_PLANS))
        # Only checksums travel at first: a model has many ops.
        sums = self._from_pair([zlib.crc32(text.encode()) for text, *_ in lines], other)
        pairs = enumerate(itertools.zip_longest(*sums))
        place = next((n for n, (ours, theirs) in pairs if ours != theirs), -1)
        own = [*lines[min(place, len(lines) - 1)], self._call.text]
        first, second = self._from_pair(own, other)
        raise InputError(
            f"the ranks disagree: on rank 0 {first[0]}{first[1]}, but on rank {other} "
            f"{second[0]}{second[1]}. {first[2]}.\n"
            f"  rank 0 is {first[3]}\n  rank {other} is {second[3]}"
        )

    def _from_pair(self, own: object, other: int) -> list[Any]:
        """What rank 0 and one other rank say."""
        message = json.dumps(own if self._job.rank() in (0, other) else None)
        messages = self._job.control.exchange(message, self._call.describe)
        return [json.loads(messages[rank]) for rank in (0, other)]


class Agreements:
    """Those of one Fusion. `origin` is its last line."""

    def __init__(self, job: Communicator, fusion: Fusion, origin: str) -> None:
        self._job, self._fusion, self._origin = job, fusion, origin

    def on(self, plan: GlobalPlan, arguments: Arguments, mode: str) -> Agreement:
        lines, origin, facts = user_lines(sys._getframe(), most=1), self._origin, arguments.facts

        def describe() -> str:
            kinds = list(dict.fromkeys(fact.partition(" is ")[2] for fact in facts))
            inputs = "; ".join(kinds[:_MOST_SHOWN]) + "; ..." * (len(kinds) > _MOST_SHOWN)
            return (
                f"in a call of the fusion that ends at {origin}, on {inputs or 'no tensors'} "
                f"(first made at {''.join(lines) or 'its start'})"
            )

        shared = [*facts, mode, f"the sizes are {dict(sorted(arguments.sizes.items()))}"]
        return Agreement(self._job, describe, shared, *self._parts, plan.fingerprint)

    @cached_property
    def _parts(self) -> tuple[Listing, Replicas | None]:
        found = replicas_of(self._fusion, rank := self._job.rank())
        return Listing(self._fusion), Replicas(found, rank) if found else None


def agree(
    job: Communicator,
    purpose: str,
    facts: Sequence[str],
    copies: Sequence[tuple[str, Any, Sequence[int]]] = (),
) -> None:
    """For a call that is no Fusion's. A copy is a name, a tensor, and the ranks that hold it."""
    found = [Replica(n, name, team, is_plain=True) for n, (name, _, team) in enumerate(copies)]
    replicas = Replicas(found, job.rank()) if found else None
    agreement = Agreement(job, lambda: purpose, [f"it is {purpose}", *facts], _NO_OPS, replicas)
    agreement.check([tensor for _, tensor, _ in copies])


def note_numbers(job: Communicator, numbers: Sequence[complex]) -> None:
    """For an op that each rank runs on its own shard. The next check compares them."""
    history = _history_of(job)
    history.noted = zlib.crc32(repr(numbers).encode(), history.noted)


def announce_failure(job: Communicator, error: Exception) -> None:
    """Takes the place of this rank's `check`, so that the others raise too."""
    _history_of(job).noted = 0
    text = f"{type(error).__name__}: {error}"
    job.control.announce(json.dumps({"error": text}), f"in a call that fails: {text}")


def _history_of(job: Communicator) -> _History:
    return _HISTORIES.get(job) or _HISTORIES.setdefault(job, _History())


def _compare_replicas(by_rank: Sequence[dict[str, Any]]) -> None:
    for rank, sketches in enumerate(by_rank):
        for subject, (first, sketch) in sketches.items():
            if subject in by_rank[first] and differ(by_rank[first][subject][1], sketch):
                raise InputError(
                    f"{subject} is replicated, but differs between rank {first} and rank {rank}. "
                    f"{_SAME_VALUES}"
                )


_NO_OPS = Listing(Fusion())
