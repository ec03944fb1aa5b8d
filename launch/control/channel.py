"""Checks between ranks. They keep off the data's transport, so they never disturb its order.

Whatever all ranks do together starts with one tally. So ranks that do different things still meet
there, and can then say what they do in a round through the store.
"""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardfuse.cache import Cache
from shardfuse.errors import CommunicationError
from shardfuse.launch.control.flight_recorder import CallRecord, Describe, FlightRecorder
from shardfuse.launch.control.reports import named
from shardfuse.launch.control.roll_call import RollCall, append, peek
from shardfuse.launch.control.tally import PRIME, Tally
from shardfuse.launch.job import Job

MAX_COUNTED = 4096
_LARGEST_VALUE = 4 << 20  # the store refuses 8 MiB
_DISSENT = 1  # a share that no other ranks' cancel


@dataclass
class History:
    """What is the same on all ranks, whatever each one has in its caches."""

    # How often they have agreed on each kind of call.
    counts: Cache[str, int] = field(default_factory=lambda: Cache(MAX_COUNTED))
    # Checksums that wait for the next call's tally.
    noted: list[int] = field(default_factory=list)


class ControlChannel:
    """Rounds in which every rank leaves one message. A `purpose` completes "rank 1 is ...".

    The store keeps a round's first message and those that differ from it. So each rank makes the
    same few requests in a job of any size, and reads one message if all say the same.
    """

    def __init__(
        self,
        job: Job,
        store: dist.Store,
        timeout: float,
        recorder: FlightRecorder | None = None,
        is_whole_job: bool = True,
    ) -> None:
        self.rounds = 0
        self.history = History()
        self.tally: Tally = lambda share, describe: 0  # until the ranks have a way to add up
        self._dissenting: threading.Thread | None = None
        self._job = job
        self._store = store
        self._timeout = timeout
        self._recorder = recorder or FlightRecorder()
        # The watchdog holds all ranks to one count of calls, which parts of a job need not share.
        self._note = self._recorder.calls.append if is_whole_job else lambda call: None

    def agrees(self, share: int, call: CallRecord) -> bool:
        """Whether all ranks' shares cancel. If not, each must go on to `explain` itself."""
        self._note(call)
        if self._dissenting is not None:
            self._finish_dissent(call)
        return not self.tally(share, call.describe) % PRIME

    def exchange(self, message: str, purpose: str | Describe) -> list[str]:
        """Returns every rank's message of this round."""
        describe = (lambda: purpose) if isinstance(purpose, str) else purpose
        self.agrees(_DISSENT, CallRecord(describe))
        return self.explain(message, describe)

    def explain(self, message: str, describe: Describe) -> list[str]:
        """The round that follows a tally in which the ranks did not agree."""
        roll_call, first = self._start_round(message)
        self._recorder.waiting(describe, self._wait, roll_call, describe)
        others = dict(map(json.loads, peek(self._store, self._key("others")).splitlines()))
        self._finish_round(roll_call)
        return [others.get(rank, first) for rank in range(self._job.size)]

    def announce(self, message: str, purpose: str) -> None:
        """Takes part in a round without waiting for it, as a rank that is about to raise must."""
        self._note(call := CallRecord(lambda: purpose))
        self._finish_dissent(call)
        self._start_dissent()
        roll_call, _ = self._start_round(message)
        self._finish_round(roll_call)

    def gather(self, data: bytes, purpose: str) -> list[bytes]:
        """On rank 0, every rank's data, which may be large. The others get an empty list."""
        starts = range(0, len(data), _LARGEST_VALUE)
        prefix = f"gathered/{self.rounds}"
        for number, start in enumerate(starts):
            piece: Any = data[start : start + _LARGEST_VALUE]  # torch's stubs allow only text
            self._store.set(f"{prefix}/{self._job.rank}/{number}", piece)
        counts = self.exchange(str(len(starts)), purpose)
        return [
            b"".join(self._take(f"{prefix}/{rank}/{number}") for number in range(int(count)))
            for rank, count in enumerate(counts if self._job.rank == 0 else ())
        ]

    def _start_dissent(self) -> None:
        """On a thread, as the others may never come, and an error should not wait for them."""
        self._dissenting = threading.Thread(target=self._dissent, daemon=True)
        self._dissenting.start()

    def _dissent(self) -> None:
        with contextlib.suppress(CommunicationError):
            self.tally(_DISSENT, None)

    def _finish_dissent(self, call: CallRecord) -> None:
        if self._dissenting is not None:
            self._recorder.waiting(call.describe, self._dissenting.join)
            self._dissenting = None

    def _take(self, key: str) -> bytes:
        value = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _key(self, name: str) -> str:
        return f"round/{self.rounds}/{name}"

    def _start_round(self, message: str) -> tuple[RollCall, str]:
        """Starts a round. Also returns its first message."""
        self.rounds += 1
        # Quoted, as the store takes an empty value for a missing one.
        first = json.loads(self._store.compare_set(self._key("first"), "", json.dumps(message)))
        if message != first:
            append(self._store, self._key("others"), json.dumps([self._job.rank, message]) + "\n")
        roll_call = RollCall(self._store, self._key("ranks"), self._job.size)
        roll_call.sign(self._job.rank)
        return roll_call, first

    def _wait(self, roll_call: RollCall, describe: Describe) -> None:
        try:
            self._store.wait([roll_call.complete], timedelta(seconds=self._timeout))
        except dist.DistNetworkError as error:
            raise CommunicationError(f"rank {self._job.rank} lost the store: {error}") from error
        except RuntimeError as error:
            raise CommunicationError(
                f"rank {self._job.rank} waited {self._timeout:g} s for {named(roll_call.absent())} "
                f"{describe()}; every rank must make the same calls with the same global shapes "
                "(or raise SHARDFUSE_TIMEOUT)"
            ) from error

    def _finish_round(self, roll_call: RollCall) -> None:
        """The last rank out of a round clears it."""
        if self._store.add(self._key("finished"), 1) == self._job.size:
            for key in (*roll_call.keys, *map(self._key, ("first", "others", "finished"))):
                self._store.delete_key(key)
