"""Checks between ranks. They go through the store, so they never disturb the order of data."""

from datetime import timedelta

import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.job import Job


class ControlChannel:
    """Rounds in which every rank leaves one message."""

    def __init__(self, job: Job, store: dist.Store, timeout: float) -> None:
        self._job = job
        self._store = store
        self._timeout = timeout
        self._round = 0

    def exchange(self, message: str, purpose: str) -> list[str]:
        """Returns every rank's message of this round."""
        keys = self._leave(message)
        try:
            self._store.wait(keys, timedelta(seconds=self._timeout))
        except RuntimeError as error:
            missing = [f"rank {n}" for n, key in enumerate(keys) if not self._store.check([key])]
            raise CommunicationError(
                f"rank {self._job.rank} waited {self._timeout:g} s for {', '.join(missing)} "
                f"{purpose}; every rank must make the same calls with the same global shapes "
                "(or raise SHARDFUSE_TIMEOUT)"
            ) from error
        messages = [value.decode() for value in self._store.multi_get(keys)]
        self._finish(keys)
        return messages

    def announce(self, message: str) -> None:
        """Takes part in a round without waiting for it, as a rank that is about to raise must."""
        self._finish(self._leave(message))

    def _leave(self, message: str) -> list[str]:
        self._round += 1
        keys = [f"round/{self._round}/{rank}" for rank in range(self._job.size)]
        self._store.set(keys[self._job.rank], message)
        return keys

    def _finish(self, keys: list[str]) -> None:
        """The last rank out of a round clears it."""
        counter = f"round/{self._round}/finished"
        if self._store.add(counter, 1) == self._job.size:
            for key in (*keys, counter):
                self._store.delete_key(key)
