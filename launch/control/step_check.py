"""Finds a rank that ends while others go on: each counts its calls against the rank before it."""

import json
import time
import zlib
from collections import deque
from typing import Any

import torch.distributed as dist

from shardfuse.launch.control.flight_recorder import END, CallRecord
from shardfuse.launch.job import Job


class StepCheck:
    """It runs on the watchdog's thread, so a call only has to note itself in the recorder."""

    def __init__(self, job: Job, store: dist.Store) -> None:
        self._neighbour = (job.rank - 1) % job.size
        self.made = 0
        # Since when this rank has been ahead of a neighbour that makes no call.
        self.ahead_since: float | None = None
        self.ended_early: list[int] = []
        self._difference: str | None = None
        self._rank = job.rank
        self._store = store
        # Batches of calls. The store's queues would do, but hold Python's lock while they wait.
        self._sent = self._received = 0
        self._own: deque[CallRecord] = deque()
        self._theirs: deque[str] = deque()

    @property
    def is_settled(self) -> bool:
        """Whether every call so far is known to match."""
        return self.ahead_since is None and self._difference is None

    def update(self, noted: deque[CallRecord]) -> str | None:
        """Takes the calls out of `noted`. Returns the first difference, in words."""
        if calls := [noted.popleft() for _ in range(len(noted))]:
            self._own += calls
            self.made += len(calls) - (calls[-1] is END)
            self._store.set(f"calls/{self._rank}/{self._sent}", _packed(calls))
            self._sent += 1
        while self._store.check([batch := f"calls/{self._neighbour}/{self._received}"]):
            self._theirs += _unpacked(self._store.get(batch))
            self._store.delete_key(batch)
            self._received += 1
            self.ahead_since = None
        while self._own and self._theirs and self._difference is None:
            ours, theirs = self._own.popleft(), self._theirs.popleft()
            if (ours is END) != (theirs == END.text):
                sides = sorted([(self._rank, ours.text), (self._neighbour, theirs)])
                self.ended_early = [rank for rank, text in sides if text == END.text]
                self._difference = "\n".join(f"  rank {rank} is {text}" for rank, text in sides)
        is_ahead = bool(self._own) and self._own[0] is not END
        self.ahead_since = (self.ahead_since or time.monotonic()) if is_ahead else None
        return self._difference


def _packed(calls: list[CallRecord]) -> Any:
    """Bytes, which the store takes, though torch's stubs allow only text."""
    places = {call: place for place, call in enumerate(dict.fromkeys(calls))}
    table = [call.text for call in places]
    return zlib.compress(json.dumps([table, list(map(places.get, calls))]).encode(), 1)


def _unpacked(data: bytes) -> list[str]:
    table, places = json.loads(zlib.decompress(data))
    return [table[place] for place in places]
