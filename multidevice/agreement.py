"""Before new sizes first move data, the ranks check that they all can, and mean the same."""

import hashlib
import json
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from shardfuse.errors import CommunicationError, InputError
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.ledger import Call
from shardfuse.launch.reports import user_lines

_MOST_SHOWN = 12


def announce_failure(communicator: Communicator, error: Exception) -> None:
    text = f"{type(error).__name__}: {error}"
    communicator.control.announce(json.dumps({"error": text}), f"in a call that fails: {text}")


def agree(
    communicator: Communicator, facts: Sequence[str], mode: str, fingerprint: str, origin: str
) -> Call:
    """Raises on every rank if one has failed, or if their facts or plans differ.

    Returns what later calls of these sizes note in the ledger. `origin` is the fusion's last line.
    """
    control, lines = communicator.control, user_lines(sys._getframe(), most=1)

    def describe(which: str) -> str:
        kinds = list(dict.fromkeys(fact.partition(" is ")[2] for fact in facts))
        inputs = "; ".join(kinds[:_MOST_SHOWN]) + "; ..." * (len(kinds) > _MOST_SHOWN)
        return (
            f"in {which} call of the fusion that ends at {origin}, on {inputs or 'no tensors'} "
            f"(first made at {''.join(lines) or 'its start'})"
        )

    own = json.dumps({"facts": [*facts, mode], "plan": fingerprint})
    # Only digests travel, unless they differ: a model has many inputs, and a job many ranks.
    digest = json.dumps({"plan": hashlib.sha256(own.encode()).hexdigest()[:24]})
    messages = control.exchange(digest, partial(describe, "a new"))
    if any(message != digest for message in messages):
        _raise_unless_all_have("plan", _parsed(messages))
        _raise_difference(_parsed(control.exchange(own, partial(describe, "a new"))))
    return Call(control.rounds, partial(describe, "a repeated"))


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


def share_seed(communicator: Communicator, drawn: int) -> int:
    """Rank 0's seed. Ranks whose generators differ must still make the same random tensor."""
    messages = communicator.control.exchange(json.dumps({"seed": drawn}), "sharing a random seed")
    reports = _parsed(messages)
    _raise_unless_all_have("seed", reports)
    return int(reports[0]["seed"])


def _parsed(messages: Sequence[str]) -> list[dict[str, Any]]:
    return [json.loads(message) if message.startswith("{") else {} for message in messages]


def _raise_unless_all_have(key: str, reports: Sequence[dict[str, Any]]) -> None:
    for rank, report in enumerate(reports):
        if "error" in report:
            raise InputError(f"rank {rank} cannot make this call. {report['error']}")
    for rank, report in enumerate(reports):
        if key not in report:
            place = "in another call" if report else "at a barrier"
            raise CommunicationError(
                f"rank {rank} is {place} while others run a fusion; "
                "make the same calls on every rank"
            )
