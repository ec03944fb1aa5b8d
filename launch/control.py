"""Checks between ranks. They go through the store, so they never disturb the order of data."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.job import Job
from shardfuse.launch.ledger import ROUND, Call, Describe, Ledger
from shardfuse.launch.reports import named

_LARGEST_VALUE = 4 << 20  # the store refuses 8 MiB


class ControlChannel:
    """Rounds in which every rank leaves one message. A `purpose` completes "rank 1 is ..."."""

    def __init__(
        self, job: Job, store: dist.Store, timeout: float, ledger: Ledger | None = None
    ) -> None:
        self.rounds = 0
        self._job = job
        self._store = store
        self._timeout = timeout
        self._ledger = ledger or Ledger()

    def exchange(self, message: str, purpose: str | Describe) -> list[str]:
        """Returns every rank's message of this round."""
        describe = (lambda: purpose) if isinstance(purpose, str) else purpose
        keys = self._leave(message, describe)
        self._ledger.waiting(describe, self._wait, keys, describe)
        messages = [value.decode() for value in self._store.multi_get(keys)]
        self._finish(keys)
        return messages

    def announce(self, message: str, purpose: str) -> None:
        """Takes part in a round without waiting for it, as a rank that is about to raise must."""
        self._finish(self._leave(message, lambda: purpose))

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

    def _take(self, key: str) -> bytes:
        value = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _leave(self, message: str, describe: Describe) -> list[str]:
        self.rounds += 1
        self._ledger.calls.append(Call(ROUND, describe))
        keys = [f"round/{self.rounds}/{rank}" for rank in range(self._job.size)]
        self._store.set(keys[self._job.rank], message)
        return keys

    def _wait(self, keys: list[str], describe: Describe) -> None:
        try:
            self._store.wait(keys, timedelta(seconds=self._timeout))
        except dist.DistNetworkError as error:
            raise CommunicationError(f"rank {self._job.rank} lost the store: {error}") from error
        except RuntimeError as error:
            raise CommunicationError(
                f"rank {self._job.rank} waited {self._timeout:g} s for {named(self._absent(keys))} "
                f"{describe()}; every rank must make the same calls with the same global shapes "
                "(or raise SHARDFUSE_TIMEOUT)"
            ) from error

    def _absent(self, keys: list[str]) -> list[int]:
        return [rank for rank, key in enumerate(keys) if not self._store.check([key])]

    def _finish(self, keys: list[str]) -> None:
        """The last rank out of a round clears it."""
        counter = f"round/{self.rounds}/finished"
        if self._store.add(counter, 1) == self._job.size:
            for key in (*keys, counter):
                self._store.delete_key(key)
