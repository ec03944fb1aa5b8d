"""Keeps MPI's requests moving while a rank computes. They only move inside an MPI call."""

import threading
import time
from typing import Any

# Seconds between two tests, doubling. A new request has handshakes to get through; after those, a
# socket's buffers last the longest pause at 10 Gbit/s.
_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-3


class ProgressThread:
    """It sleeps while it has no request, so a collective with no overlap pays nothing."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._pending: dict[int, list[Any]] = {}
        self._errors: dict[int, Exception] = {}
        self._pause = _FIRST_PAUSE
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="shardfuse-mpi", daemon=True).start()

    def hand_over(self, requests: list[Any]) -> None:
        with self._changed:
            self._pending[id(requests)] = requests
            self._pause = _FIRST_PAUSE
            self._changed.notify()

    def take_back(self, requests: list[Any]) -> None:
        """Two threads may not test one request. Raises what testing these has raised."""
        with self._changed:
            self._pending.pop(id(requests), None)
        if (error := self._errors.pop(id(requests), None)) is not None:
            raise error

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._pending.__len__)
                for key, requests in list(self._pending.items()):
                    try:
                        is_over = self._mpi.Request.Testall(requests)
                    except self._mpi.Exception as error:
                        self._errors[key], is_over = error, True
                    if is_over:
                        del self._pending[key]
                pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
            time.sleep(pause)
