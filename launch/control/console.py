"""One writer for all ranks' dumps.

A launcher forwards each rank's pipe in chunks, so even whole writes under a lock can interleave.
Instead every rank hands its text to a thread of rank 0, and waits until it is out.
"""

import threading
import time
import zlib
from datetime import timedelta

import torch.distributed as dist

from shardfuse.dump import write_to_stdout

_QUEUE = "console/queue"
_CLOSED = "console/closed"
_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits


class Console:
    def __init__(self, rank: int, store: dist.Store, timeout: float) -> None:
        self._rank = rank
        self._store = store
        self._timeout = timeout
        self._writer: threading.Thread | None = None
        if rank == 0:
            # A connection of its own, as the thread blocks in it. torch's stubs lack the method.
            own = store.clone()  # type: ignore[attr-defined]
            self._writer = threading.Thread(target=self._serve, args=[own], daemon=True)
            self._writer.start()

    def write(self, text: str) -> None:
        receipt = f"console/written/{self._rank}"
        self._store.queue_push(_QUEUE, zlib.compress(f"{receipt}\n{text}".encode()))
        deadline = time.monotonic() + self._timeout
        while not self._store.check([_CLOSED]) and time.monotonic() < deadline:
            if self._store.delete_key(receipt):
                return
            time.sleep(0.001)
        if not self._store.delete_key(receipt):
            write_to_stdout(text)

    def close(self) -> None:
        if self._writer is not None:
            self._store.queue_push(_QUEUE, zlib.compress(b""))
            self._writer.join(self._timeout)

    @staticmethod
    def _serve(store: dist.Store) -> None:
        store.set_timeout(_LONGEST_WAIT)
        try:
            while message := zlib.decompress(store.queue_pop(_QUEUE)).decode():
                receipt, text = message.split("\n", 1)
                write_to_stdout(text)
                store.set(receipt, "")
        finally:
            store.set(_CLOSED, "")
