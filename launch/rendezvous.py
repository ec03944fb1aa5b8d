"""The key-value store where a job's ranks meet."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.job import Job
from shardfuse.launch.mpi import start_mpi


def open_store(job: Job, timeout: float) -> dist.Store:
    limit = timedelta(seconds=timeout)
    if job.size == 1:
        return dist.HashStore()
    if job.launcher == "mpirun":
        return _store_announced_by_mpi(job, limit)
    try:
        store, _, _ = next(dist.rendezvous("env://", job.rank, job.size, timeout=limit))
    except (ValueError, RuntimeError) as error:
        raise CommunicationError(
            f"rank {job.rank} of {job.size} could not meet the others: {error}\n"
            "Start the job with torchrun or mpirun"
        ) from error
    # torchrun keeps its store when it restarts the ranks.
    return dist.PrefixStore(f"shardfuse/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def store_outlives_ranks() -> bool:
    """Whether torchrun holds the store. Otherwise rank 0 does."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _store_announced_by_mpi(job: Job, limit: timedelta) -> dist.Store:
    world = start_mpi(job).COMM_WORLD
    if job.rank != 0:
        host, port = world.bcast(None)
        return dist.TCPStore(host, port, timeout=limit)
    host = "127.0.0.1" if job.is_one_host else socket.gethostname()
    listener = socket.create_server((host if job.is_one_host else "", 0), backlog=job.size + 8)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, timeout=limit, master_listen_fd=listener.detach()
    )
    world.bcast((host, port))
    return store
