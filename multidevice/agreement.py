"""Before new sizes first move data, the ranks check that they all can, and mean the same."""

import json
from collections.abc import Sequence
from typing import Any

from shardfuse.errors import CommunicationError, InputError
from shardfuse.launch.communicator import Communicator


def announce_failure(communicator: Communicator, error: Exception) -> None:
    communicator.control.announce(json.dumps({"error": f"{type(error).__name__}: {error}"}))


def agree(communicator: Communicator, facts: Sequence[str], fingerprint: str) -> None:
    """Raises on every rank if one has failed, or if their facts or plans differ."""
    own = json.dumps({"facts": list(facts), "plan": fingerprint})
    messages = communicator.control.exchange(own, "to check a new plan")
    if all(message == own for message in messages):
        return
    reports: list[dict[str, Any]] = [json.loads(message) if message else {} for message in messages]
    _raise_unless_all_have("plan", reports)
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
    messages = communicator.control.exchange(json.dumps({"seed": drawn}), "to share a random seed")
    reports: list[dict[str, Any]] = [json.loads(message) if message else {} for message in messages]
    _raise_unless_all_have("seed", reports)
    return int(reports[0]["seed"])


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
