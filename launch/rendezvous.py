"""The key-value store where a job's ranks meet."""

import contextlib
import socket
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.job import LOOPBACK, Job, meeting_point, store_outlives_ranks
from shardfuse.launch.mpi import broadcast_at_start
from shardfuse.launch.reports import named


def open_store(job: Job, timeout: float) -> dist.Store:
    """Returns once every rank has joined."""
    if job.size == 1:
        return dist.HashStore()
    place = meeting_point(job)
    try:
        store = _host(job, place, timeout) if holds_store(job) else None
        if place is None:
            place = broadcast_at_start(job, store and (store.host, store.port), timeout)
        store = store or dist.TCPStore(place[0], place[1], timeout=timedelta(seconds=timeout))
        return _new_attempt(job, store, timeout)
    except (OSError, dist.DistError) as error:
        at = "" if place is None else f" at {place[0]}:{place[1]}"
        raise CommunicationError(
            f"rank {job.rank} of {job.size} could not meet the others{at}: {error}\nCheck that "
            "rank 0 has started, and that every host can reach its own; if the port is taken, set "
            "MASTER_PORT"
        ) from error


def holds_store(job: Job) -> bool:
    return job.rank == 0 and not store_outlives_ranks()


def serve_store(address: str, port: int, timeout: float, is_private: bool) -> dist.TCPStore:
    """A private one listens on that address alone. Port 0 is any free one.

    torch shares the server with other stores of this process that name its port, such as that of
    a default group which the user makes before or after.
    """
    descriptor = None
    if is_private or port == 0:
        with contextlib.suppress(OSError) if port else contextlib.nullcontext():
            listener = socket.create_server((address if is_private else "", port), backlog=4096)
            port, descriptor = listener.getsockname()[1], listener.detach()
    limit = timedelta(seconds=timeout)
    return dist.TCPStore(
        address, port, is_master=True, timeout=limit, multi_tenant=True, master_listen_fd=descriptor
    )


def _host(job: Job, place: tuple[str, int] | None, timeout: float) -> dist.TCPStore:
    address, port = place or (LOOPBACK if job.is_one_host else socket.gethostname(), 0)
    return serve_store(address, port, timeout, is_private=job.is_one_host)


def _new_attempt(job: Job, store: dist.Store, timeout: float) -> dist.Store:
    """A part of the store that no earlier run of these ranks has used.

    torchrun keeps its store when it restarts the ranks, and its count of restarts differs between
    hosts. So rank 0 names the attempt, and the others pass over one that they were in before.
    """
    if job.rank == 0:
        store.set("shardfuse/attempt", uuid.uuid4().hex)
    name, attempt, is_new = b"", store, False
    for _ in _polls(timeout):
        if (latest := store.compare_set("shardfuse/attempt", "", "")) != name:
            name, attempt = latest, dist.PrefixStore(f"shardfuse/{latest.decode()}", store)
            is_new = attempt.add(f"joined/{job.rank}", 1) == 1
        if job.rank == 0 and attempt.check([f"joined/{rank}" for rank in range(job.size)]):
            attempt.set("complete", "")
        if is_new and attempt.check(["complete"]):
            return attempt
    absent = [rank for rank in range(job.size) if not attempt.check([f"joined/{rank}"])]
    raise CommunicationError(
        f"rank {job.rank} waited {timeout:g} s for {named(absent if is_new and absent else [0])} "
        "to join the job; every rank must reach its first shardfuse call, such as "
        "Communicator.instance() (or raise SHARDFUSE_TIMEOUT)"
    )


def _polls(timeout: float) -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        yield
        time.sleep(min(0.002 + waited / 20, 0.25))
    yield
