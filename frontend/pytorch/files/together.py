"""Work on files, which may fail on one rank alone, and must then fail on all."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from shardfuse.errors import CommunicationError, ShardfuseError
from shardfuse.frontend.pytorch.tensor.per_rank import PerRank
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.reports import named
from shardfuse.multidevice.execution.agreement import agree
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.progress import progress

_LONGEST_CAUSE = 4000
_LEADS = PerRank(Counter[str])


class CheckpointError(ShardfuseError):
    """A checkpoint or an export cannot be written, or cannot be read into these objects."""


def begin(job: Communicator, function: str, facts: Sequence[str]) -> None:
    """Raises on every rank unless all are in this function, with the same facts."""
    try:
        agree(job, f"in {function}", facts)
    except CommunicationError as error:
        raise CommunicationError(
            f"{function} needs every rank, so call it outside any `if rank == 0`: {error}"
        ) from None


@contextmanager
def together(job: Communicator, purpose: str) -> Iterator[None]:
    """Every rank runs the block, and raises if any has. `purpose` completes "rank 1 is ...".

    However long a rank takes over it, the others do not take that for a stall.
    """
    failure: Exception | None = None
    try:
        with progress(purpose):
            yield
    except CommunicationError:
        raise
    except Exception as error:
        failure = error
    causes = shared(job, purpose, None if failure is None else _cause(failure))
    if failed := [rank for rank, cause in enumerate(causes) if cause]:
        where = f" on {named(failed)}" if len(failed) < len(causes) else ""
        cause = causes[job.rank() if job.rank() in failed else failed[0]]
        raise CheckpointError(f"{purpose} failed{where}: {cause}") from failure


def shared(job: Communicator, purpose: str, own: str | None) -> list[str | None]:
    """What each rank says."""
    messages = job.control.exchange(json.dumps([own]), purpose)
    if elsewhere := [rank for rank, message in enumerate(messages) if message[:1] != "["]:
        raise CommunicationError(
            f"the ranks are out of step: rank {job.rank()} is {purpose}, and {named(elsewhere)} "
            "in another call; make the same calls on every rank"
        )
    return [json.loads(message)[0] for message in messages]


def on_first_rank(job: Communicator, purpose: str, work: Callable[[], None]) -> None:
    """Rank 0 works, and waits for no one. Any other rank that calls this waits for its outcome."""
    # Only what all ranks do counts here, so calls that rank 0 made alone put no rank out of step.
    moment = f"{job.control.rounds}/{sum(job.control.history.counts.values())}/{purpose}"
    _LEADS.own()[moment] += 1
    key, store = f"outcome/{moment}/{_LEADS.own()[moment]}", job._store
    if job.rank() == 0:
        try:
            with progress(purpose):
                work()
        except Exception as error:
            store.set(key, json.dumps(_cause(error)))
            raise CheckpointError(f"{purpose} failed: {_cause(error)}") from error
        store.set(key, json.dumps(None))
    elif not isinstance(job, DryRun):
        outcome = job.recorder.waiting(lambda: f"for rank 0 to finish {purpose}", store.get, key)
        if cause := json.loads(outcome):
            raise CheckpointError(f"{purpose} failed on rank 0: {cause}")


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error}; check the path, its permissions and the free space on its disk"
    text = str(error) if isinstance(error, ShardfuseError) else f"{type(error).__name__}: {error}"
    return text[:_LONGEST_CAUSE]
