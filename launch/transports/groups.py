"""torch's own process groups: the user's, and the default one that we make on request."""

import atexit
import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardfuse.launch.job import Job
from shardfuse.launch.transports.torch_private import backend_of, is_alive


class UserGroups:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._groups: list[dist.ProcessGroup] = []

    def add(self, group: dist.ProcessGroup) -> None:
        if group not in self._groups:
            self._groups = [*filter(is_alive, self._groups), group]

    def find(self, team: tuple[int, ...], transport: str) -> tuple[Any, dist.ProcessGroup | None]:
        """A backend of that transport for exactly this team, and its group; or two Nones."""
        default = dist.group.WORLD
        if default is None or (default.rank(), default.size()) != (self._job.rank, self._job.size):
            return None, None
        device = torch.device("cuda" if transport == "nccl" else "cpu")
        for group in filter(is_alive, [*self._groups, default]):
            if tuple(dist.get_process_group_ranks(group)) == team:
                backend = backend_of(group, device)
                if backend is not None and backend.name() == transport:
                    return backend, group
        return None, None


def keep_on_loopback(job: Job, variable: str) -> None:
    """Gloo and NCCL would listen on the host's outside address. They read only the environment."""
    if job.is_one_host:
        os.environ.setdefault(variable, socket.if_indextoname(1))


def make_default_group(job: Job, store: dist.Store, device: torch.device, timeout: float) -> None:
    keep_on_loopback(job, "GLOO_SOCKET_IFNAME")
    if job.size > 1:  # without this, accelerate takes a rank on a GPU for the whole job
        os.environ.setdefault("LOCAL_RANK", str(job.local_rank))
    backend = "gloo"
    if device.type == "cuda":
        keep_on_loopback(job, "NCCL_SOCKET_IFNAME")
        backend = "cpu:gloo,cuda:nccl"
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.size, timeout=limit)
    atexit.register(_destroy, dist.group.WORLD)


def _destroy(group: dist.ProcessGroup | None) -> None:
    if group is dist.group.WORLD:
        dist.destroy_process_group()
