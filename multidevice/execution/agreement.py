"""Before each call moves data, the ranks check that they all can, and mean the same.

That takes one tally, which holds the ops, numbers, sizes and plan, and checksums of the replicated
inputs. It depends on no cache, so a rank that misses its own still agrees. Only if the tally fails
do the ranks go through the store, to find the cause and raise the same error.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import sys
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import torch

from shardfuse.errors import CommunicationError, InputError
from shardfuse.ir.formats.serialization import checksum
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.transforms.repeats import Repeat
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.flight_recorder import CallRecord, Describe
from shardfuse.launch.control.tally import PRIME, place_weights, rank_weight
from shardfuse.multidevice.execution.arguments import Arguments
from shardfuse.multidevice.execution.listing import Listing, Order
from shardfuse.multidevice.execution.replicas import Replica, Replicas, differ, replicas_of
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.stack import user_lines

OPS_COMPARED = 64
_SERIAL = "_shardfuse_serial"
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


class OrderError(InputError):
    """The ranks have captured the same ops in different orders. All of them can capture again."""


class _Parts(NamedTuple):
    """What all calls of a Fusion compare."""

    listing: Listing
    replicas: Replicas | None = None
    # The position and weight of each input whose serial number counts, if it has one.
    numbered: Sequence[tuple[int, int]] = ()
    # What its calls are counted under, if not the listing.
    counter: str = ""
    order: Order | None = None


class Agreement:
    """On calls that differ only in their values. `describe` completes "rank 1 is ..."."""

    def __init__(
        self, job: Communicator, describe: Describe, facts: Sequence[str], of: _Parts, plan: str
    ) -> None:
        self._job, self._call, self._agrees = job, CallRecord(describe), job.control.agrees
        self._facts, self._plan, self._history = facts, plan, job.control.history
        listing, replicas, self._numbered, _, self._order = of
        self._listing, self._replicas = listing, replicas
        self._counter = of.counter or listing.digest
        self._weight = rank_weight(job.rank(), range(job.size()))
        self._share = self._weight * self._key(listing) % PRIME
        self._has_values = replicas is not None or listing.takes_numbers

    def check(self, inputs: Sequence[Any]) -> None:
        """Raises on every rank if one has failed, or if their calls differ."""
        share = self._share
        for position, weight in self._numbered:
            share += weight * getattr(inputs[position], _SERIAL, 0)
        if self._has_values or self._history.noted:
            self._check_values(inputs, share)
        elif not self._agrees(share % PRIME, self._call):
            self._find_cause(inputs, {})

    def _key(self, listing: Listing) -> int:
        order = self._order.digest if self._order else ""
        text = "\n".join([*self._facts, listing.digest, order, self._plan])
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) + listing.constants

    def _check_values(self, inputs: Sequence[Any], share: int) -> None:
        listing, replicas, history = self._listing, self._replicas, self._history
        count = history.counts.get(self._counter, 0) + 1
        share += self._weight * (listing.numbers(inputs) + sum(history.noted))
        share += replicas.share(inputs, count) if replicas else 0
        if not self._agrees(share % PRIME, self._call):
            self._find_cause(inputs, replicas.sketches(inputs, count) if replicas else {})
        history.noted.clear()
        if replicas:
            history.counts.put(self._counter, count)

    def _find_cause(self, inputs: Sequence[Any], sketches: dict[str, Any]) -> None:
        """Returns if the replicas differ only by rounding."""
        whole = self._listing.whole
        own = {
            "key": (self._key(whole) + whole.numbers(inputs)) % PRIME,
            "noted": sum(self._history.noted),
            "serials": [getattr(inputs[position], _SERIAL, 0) for position, _ in self._numbered],
            "sketches": sketches,
            "unordered": self._order and self._unordered(inputs),
            "is_canonical": self._order and self._order.is_canonical,
        }
        self._history.noted.clear()
        reports = self._reports(own)
        for rank, report in enumerate(reports):
            if report["key"] != reports[0]["key"]:
                if _may_differ_in_order_alone(reports):
                    raise OrderError(
                        f"the ranks have run their ops in different orders, {self._call.text}"
                    )
                self._raise_difference(inputs, rank)
            if report["noted"] != reports[0]["noted"]:
                raise InputError(
                    f"since their last call together, rank 0 and rank {rank} have run different "
                    f"ops or numbers on sharded tensors, whose results are now wrong. {_SAME_OPS}"
                )
        for place, (position, _) in enumerate(self._numbered):
            if len({report["serials"][place] for report in reports} - {0}) > 1:
                raise InputError(
                    f"the ranks are out of step: they pass shards of different tensors as input "
                    f"{position}, {self._call.text}. {_SAME_CALLS}, on the same tensors"
                )
        _compare_replicas([report["sketches"] for report in reports])

    def _unordered(self, inputs: Sequence[Any]) -> str:
        kinds = sorted(fact.partition(" is ")[2] for fact in self._facts)
        return checksum([kinds, self._listing.whole.unordered(inputs)])

    def _reports(self, own: dict[str, Any]) -> list[Any]:
        """Every rank's, unless one has failed or is doing something else."""
        messages = self._job.control.explain(json.dumps(own), self._call.describe)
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
        return reports

    def _raise_difference(self, inputs: Sequence[Any], other: int) -> NoReturn:
        lines: list[_Line] = [(fact, "", _SAME_SHAPES) for fact in self._facts]
        for op, source in self._listing.whole.lines(inputs):
            lines.append((f"it runs {op}", f" at {source}", _SAME_OPS))
        lines += (
            ((f"it reads {x}", "", _SAME_OPS) for x in self._order.names) if self._order else ()
        )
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

    def __init__(
        self,
        job: Communicator,
        fusion: Fusion,
        origin: str,
        order: Order | None,
        repeats: Sequence[Repeat],
    ) -> None:
        self._job, self._fusion, self._origin, self._order = job, fusion, origin, order
        self._repeats = repeats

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
        return Agreement(self._job, describe, shared, self._parts, plan.fingerprint)

    @cached_property
    def _parts(self) -> _Parts:
        found = replicas_of(self._fusion, rank := self._job.rank(), self._repeats)
        given = zip(itertools.count(), self._fusion.inputs(), place_weights())
        numbered = [
            (position, weight * rank_weight(rank, value.mesh.ranks) % PRIME)
            for position, value, weight in given
            if isinstance(value, TensorView) and value.mesh is not None
        ]
        replicas = Replicas(found, rank) if found else None
        return _Parts(Listing(self._fusion, self._repeats), replicas, numbered, order=self._order)


def agree(job: Communicator, purpose: str, facts: Sequence[str]) -> None:
    """For something other than a Fusion that all ranks do together."""
    Agreement(job, lambda: purpose, [f"it is {purpose}", *facts], _Parts(_NO_OPS), "").check(())


def agreement_on(job: Communicator, purpose: str, replicas: Sequence[Replica] = ()) -> Agreement:
    """As `agree`, for something that the ranks do again and again, on copies of these tensors."""
    copies = Replicas(replicas, job.rank()) if replicas else None
    parts = _Parts(_NO_OPS, copies, counter=purpose)
    return Agreement(job, lambda: purpose, [f"it is {purpose}"], parts, "")


def lists_if_unlike(
    job: Communicator, purpose: str, team: Sequence[int], own: Sequence[Any]
) -> list[Any] | None:
    """Every rank's list, or None if in each team all have the same. It must follow an agreement."""
    text, call = json.dumps(own), CallRecord(lambda: purpose)
    digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
    if job.control.agrees(rank_weight(job.rank(), team) * digest % PRIME, call):
        return None
    return list(map(json.loads, job.control.explain(text, call.describe)))


def agree_on_tensor(
    job: Communicator, subject: str, tensor: torch.Tensor, team: Sequence[int], fact: str
) -> None:
    """Raises on every rank unless the ranks of each one's `team` have the same tensor."""
    parts = _Parts(_NO_OPS, Replicas([Replica(0, subject, team, is_plain=True)], job.rank()))
    facts = [f"{subject} is {tensor.dtype}, {fact}"]
    Agreement(job, lambda: f"comparing {subject}", facts, parts, "").check([tensor])


def number_shard(job: Communicator, local: torch.Tensor) -> None:
    """After `agree_on_tensor`. Calls then notice if ranks pass shards of different tensors."""
    setattr(local, _SERIAL, job.control.history.counts[_NO_OPS.digest])


def serial_of(local: torch.Tensor) -> int:
    """0 for a shard that has none."""
    return getattr(local, _SERIAL, 0)


def takes_notes(job: Communicator) -> bool:
    """Noting every op of an optimizer would slow it down, and the first few show its rates."""
    return len(job.control.history.noted) < OPS_COMPARED


def note_op(job: Communicator, name: str, numbers: Sequence[complex]) -> None:
    """For an op that each rank runs on its own shard. The next check compares it."""
    job.control.history.noted.append(zlib.crc32(f"{name}{numbers}".encode()))


def announce_failure(job: Communicator, error: Exception) -> None:
    """Takes the place of this rank's `check`, so that the others raise too."""
    text = f"{type(error).__name__}: {error}"
    job.control.history.noted.clear()
    job.control.announce(json.dumps({"error": text}), f"in a call that fails: {text}")


def _may_differ_in_order_alone(reports: Sequence[Any]) -> bool:
    is_alike = len({(report["unordered"], report["noted"]) for report in reports}) == 1
    return is_alike and any(report["is_canonical"] is False for report in reports)


def _compare_replicas(by_rank: Sequence[dict[str, Any]]) -> None:
    for rank, sketches in enumerate(by_rank):
        for subject, (first, sketch) in sketches.items():
            if subject in by_rank[first] and differ(by_rank[first][subject][1], sketch):
                raise InputError(
                    f"{subject} is replicated, but differs between rank {first} and rank {rank}. "
                    f"{_SAME_VALUES}"
                )


_NO_OPS = Listing(Fusion())
