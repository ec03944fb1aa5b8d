"""Keeps MPI's messages moving while a rank does something else. They only move inside an MPI call.

That holds for a finished request too. Its last message may still be queued, and the peer would wait
for it for ever while this rank waits for the peer outside MPI.
"""

import threading
import time
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

# Seconds between two tests, doubling. A new request has handshakes to get through; after those, a
# socket's buffers last the longest pause at 10 Gbit/s.
_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-3
_IDLE_PAUSE = 0.05  # with no request; long enough that other collectives pay nothing


class ProgressThread:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._pending: dict[int, list[Any]] = {}
        self._errors: dict[int, Exception] = {}
        self._pause = _FIRST_PAUSE
        self._changed = threading.Condition()
        self._is_stopped = False
        # MPI_Finalize starts by deleting this attribute, whoever calls it.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self._stop()), None)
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

    def paused(self) -> AbstractContextManager[bool]:
        """For MPI calls that keep Python's lock. A sum of halves needs it while it holds MPI's."""
        return self._changed

    def _stop(self) -> None:
        with self._changed:
            self._is_stopped = True

    def _run(self) -> None:
        while True:
            with self._changed:
                has_requests = self._changed.wait_for(self._pending.__len__, _IDLE_PAUSE)
                if self._is_stopped:
                    return
                if has_requests:
                    self._test_requests()
                else:
                    self._mpi.COMM_WORLD.Iprobe()
                pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
            time.sleep(pause)

    def _test_requests(self) -> None:
        for key, requests in list(self._pending.items()):
            try:
                is_over = self._mpi.Request.Testall(requests)
            except self._mpi.Exception as error:
                self._errors[key], is_over = error, True
            if is_over:
                del self._pending[key]


@cache
def progress_thread(mpi: Any) -> ProgressThread | None:
    """None if the user started MPI for one thread. Data then moves only during the waits."""
    return ProgressThread(mpi) if mpi.Query_thread() == mpi.THREAD_MULTIPLE else None
