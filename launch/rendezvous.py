"""The key-value store where a job's ranks meet."""

import errno
import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.addresses import family_of, interface_towards, store_address
from shardfuse.launch.control.reports import named
from shardfuse.launch.control.roll_call import RollCall, peek
from shardfuse.launch.job import Job, meeting_point, store_outlives_ranks
from shardfuse.launch.transports.mpi import broadcast_at_start


def open_store(job: Job, timeout: float) -> dist.Store:
    """Returns once every rank has joined."""
    if job.size == 1:
        return dist.HashStore()
    place = meeting_point(job)
    try:
        if place is not None and not store_outlives_ranks():
            place = _settled(job, place, timeout)
        store = _host(job, place, timeout) if holds_store(job) else None
        if place is None:
            place = broadcast_at_start(job, store and (store.host, store.port), timeout)
        store = store or dist.TCPStore(place[0], place[1], timeout=timedelta(seconds=timeout))
        _keep_gloo_on_the_stores_network(job, place)
        return _new_attempt(job, store, timeout)
    except (OSError, dist.DistError) as error:
        at = "" if place is None else f" at {place[0]}:{place[1]}"
        raise CommunicationError(
            f"rank {job.rank} of {job.size} could not meet the others{at}: {error}\nCheck that "
            "rank 0 has started, and that its host has that address and every host can reach it "
            "(or set MASTER_ADDR); if the port is taken, set MASTER_PORT"
        ) from error


def holds_store(job: Job) -> bool:
    return job.rank == 0 and not store_outlives_ranks()


def serve_store(address: str, port: int, timeout: float) -> dist.TCPStore:
    """It listens on that numeric address alone, where torch would take all. Port 0 is any free one.

    torch shares the server with other stores of this process that name its port, such as that of
    a default group which the user makes before or after.
    """
    descriptor = None
    try:
        listener = socket.create_server((address, port), family=family_of(address), backlog=4096)
        port, descriptor = listener.getsockname()[1], listener.detach()
    except OSError as error:
        if error.errno != errno.EADDRINUSE or not port:
            raise
    limit = timedelta(seconds=timeout)
    return dist.TCPStore(
        address, port, is_master=True, timeout=limit, multi_tenant=True, master_listen_fd=descriptor
    )


def _settled(job: Job, place: tuple[str, int], timeout: float) -> tuple[str, int]:
    address = store_address(job, place[0], timeout)
    if os.environ.get("MASTER_PORT") == str(place[1]) and "MASTER_ADDR" in os.environ:
        os.environ["MASTER_ADDR"] = address  # a default group that is made later shares the server
    return address, place[1]


def _host(job: Job, place: tuple[str, int] | None, timeout: float) -> dist.TCPStore:
    if place is not None:
        return serve_store(*place, timeout)
    name = os.environ.get("NVFUSER_MASTER_ADDR") or socket.gethostname()
    return serve_store(store_address(job, name, timeout), 0, timeout)


def _keep_gloo_on_the_stores_network(job: Job, place: tuple[str, int]) -> None:
    """It would listen wherever the host's name points, which may be a public network."""
    if job.is_one_host or (interface := interface_towards(*place)) is None:
        return
    # A store that listens everywhere can be on loopback for one host, and not for the others.
    listens_everywhere = store_outlives_ranks() or place[0] == "0.0.0.0"
    if interface != socket.if_indextoname(1) or not listens_everywhere:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _new_attempt(job: Job, store: dist.Store, timeout: float) -> dist.Store:
    """A part of the store that no earlier run of these ranks has used.

    torchrun keeps its store when it restarts the ranks, and its count of restarts differs between
    hosts. So rank 0 numbers the attempts. The others pass over one that they were in before, and
    one that it has given up.
    """
    deadline = time.monotonic() + timeout

    def wait(key: str, roll_call: RollCall | None = None) -> None:
        try:
            store.wait([key], timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        except dist.DistStoreError as error:
            absent = roll_call.absent() if roll_call else []
            raise CommunicationError(
                f"rank {job.rank} waited {timeout:g} s for {named(absent or [0])} to join the job; "
                "every rank must reach its first shardfuse call, such as Communicator.instance() "
                "(or raise SHARDFUSE_TIMEOUT)"
            ) from error

    latest = store.add("shardfuse/attempts", int(job.rank == 0))
    if job.rank == 0:
        store.set(f"shardfuse/{latest}/open", "")
        store.set(f"shardfuse/{latest - 1}/size", "0")
    number = max(latest, 1)
    while True:
        attempt = f"shardfuse/{number}"
        wait(f"{attempt}/open")
        if store.add(f"{attempt}/joined/{job.rank}", 1) == 1:
            roll_call = RollCall(store, f"{attempt}/ranks", job.size)
            roll_call.sign(job.rank)
            # Only rank 0 can tell that the attempt is the live one. It then gives the job's size.
            if job.rank == 0:
                wait(roll_call.complete, roll_call)
                store.set(f"{attempt}/size", str(job.size))
            wait(f"{attempt}/size", roll_call)
            if int(peek(store, f"{attempt}/size")) == job.size:
                return dist.PrefixStore(attempt, store)
        number += 1
