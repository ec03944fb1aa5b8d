"""Finds ranks that are out of step: each one compares its calls with those of the rank before."""

from __future__ import annotations

import json
import time
import zlib
from collections import deque

import torch.distributed as dist

from shardfuse.launch.job import Job
from shardfuse.launch.ledger import END, Call


class StepCheck:
    """It runs on the watchdog's thread, so a call only has to note itself in the ledger."""

    def __init__(self, job: Job, store: dist.Store) -> None:
        self.neighbour = (job.rank - 1) % job.size
        self.made = 0
        # Since when this rank has been ahead of a neighbour that makes no call.
        self.ahead_since: float | None = None
        self._difference: str | None = None
        self._rank = job.rank
        self._store = store
        self._inbox, self._outbox = f"calls/{self.neighbour}", f"calls/{job.rank}"
        self._own: deque[Call] = deque()
        self._theirs: deque[tuple[int, str]] = deque()

    @property
    def is_settled(self) -> bool:
        """Whether every call so far is known to match."""
        return self.ahead_since is None and self._difference is None

    def update(self, noted: deque[Call]) -> str | None:
        """Takes the calls out of `noted`. Returns the first difference, in words."""
        if calls := [noted.popleft() for _ in range(len(noted))]:
            self._own += calls
            self.made += len(calls) - (calls[-1] is END)
            self._store.queue_push(self._outbox, _packed(calls))
        for _ in range(self._store.queue_len(self._inbox)):
            self._theirs += _unpacked(self._store.queue_pop(self._inbox))
            self.ahead_since = None
        while self._own and self._theirs and self._difference is None:
            ours, (key, text) = self._own.popleft(), self._theirs.popleft()
            if ours.key != key:
                sides = sorted([(self._rank, ours.text), (self.neighbour, text)])
                self._difference = "\n".join(f"  rank {rank} is {text}" for rank, text in sides)
        is_ahead = bool(self._own) and self._own[0] is not END
        self.ahead_since = (self.ahead_since or time.monotonic()) if is_ahead else None
        return self._difference


def _packed(calls: list[Call]) -> bytes:
    places = {call: place for place, call in enumerate(dict.fromkeys(calls))}
    table = [(call.key, call.text) for call in places]
    return zlib.compress(json.dumps([table, list(map(places.get, calls))]).encode(), 1)


def _unpacked(data: bytes) -> list[tuple[int, str]]:
    table, places = json.loads(zlib.decompress(data))
    return [table[place] for place in places]
