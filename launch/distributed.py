"""NCCL and Gloo, through torch.distributed. Both run this same code.

Each team gets a backend of its own, outside torch's registry of groups. So only members make it,
and a default group that the user makes, before or after, is left alone. A team whose ranks
already share a group of the user's borrows that backend instead, as NCCL's cost GPU memory.
"""

import os
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.groups import UserGroups, is_alive, keep_on_loopback
from shardfuse.launch.job import LOOPBACK, Job
from shardfuse.launch.transport import Collective, Kind, Wait, as_bytes, failure

# From a team's store, this rank's place in it, and the team.
MakeBackend = Callable[[dist.Store, int, tuple[int, ...]], Any]

_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}


def gloo_backends(job: Job, timeout: float) -> MakeBackend:
    gloo: Any = dist.ProcessGroupGloo
    limit = timedelta(seconds=timeout)

    def make(store: dist.Store, position: int, team: tuple[int, ...]) -> Any:
        if not job.is_one_host or "GLOO_SOCKET_IFNAME" in os.environ:
            return gloo(store, position, len(team), limit)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], limit
        return gloo(store, position, len(team), options)

    return make


def nccl_backends(job: Job, timeout: float) -> MakeBackend:
    if not dist.is_nccl_available():
        raise CommunicationError("this build of torch has no NCCL; install a CUDA build of torch")
    keep_on_loopback(job, "NCCL_SOCKET_IFNAME")
    nccl: Any = dist.ProcessGroupNCCL

    def make(store: dist.Store, position: int, team: tuple[int, ...]) -> Any:
        options = nccl.Options()
        options._timeout = timedelta(seconds=timeout)
        options.global_ranks_in_group = list(team)
        options.group_name = "shardfuse-" + "-".join(map(str, team))
        return nccl(store, position, len(team), options)

    return make


class DistributedTransport:
    def __init__(
        self,
        name: str,
        rank: int,
        store: dist.Store,
        make_backend: MakeBackend,
        users: UserGroups | None,
    ) -> None:
        self.name = name
        self._rank = rank
        self._store = store
        self._make_backend = make_backend
        self._users = users
        # Each team's backend, and the user's group if it is borrowed from one.
        self._teams: dict[tuple[int, ...], tuple[Any, dist.ProcessGroup | None]] = {}
        self._times_made: Counter[tuple[int, ...]] = Counter()

    def post(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Wait:
        try:
            work = self._start(collective, send, receive)
        except RuntimeError as error:
            raise failure(collective, self._rank, error) from error

        def wait() -> None:
            try:
                work.wait()  # NCCL makes the current stream wait, not the host
            except RuntimeError as error:
                raise failure(collective, self._rank, error) from error

        return wait

    def close(self) -> None:
        for backend, owner in self._teams.values():
            if owner is None:
                backend.shutdown()
        self._teams.clear()

    def _start(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Any:
        team = self._team(collective.team)
        if collective.reduction is not None:
            op = _REDUCTIONS[collective.reduction]
            if collective.kind is Kind.all_reduce:
                return team.allreduce(receive, op)
            if collective.kind is Kind.reduce:
                return team.reduce(receive, collective.root_position, op)
            options: Any = dist.ReduceScatterOptions()
            options.reduceOp = op
            return team._reduce_scatter_base(receive, send, options)
        sent, received = as_bytes(send), as_bytes(receive)

        def pieces_at_root(buffer: torch.Tensor) -> list[list[torch.Tensor]]:
            return (
                [list(buffer.chunk(len(collective.team)))] if self._rank == collective.root else []
            )

        match collective.kind:
            case Kind.all_gather:
                return team._allgather_base(received, sent)
            case Kind.broadcast:
                return team.broadcast(received, collective.root_position)
            case Kind.gather:
                options = dist.GatherOptions()
                options.rootRank = collective.root_position
                return team.gather(pieces_at_root(received), [sent], options)
            case Kind.scatter:
                options = dist.ScatterOptions()
                options.rootRank = collective.root_position
                return team.scatter([received], pieces_at_root(sent), options)
        # send_recv too: NCCL runs this as one batch of sends and receives, which cannot deadlock.
        sends = [count * send.itemsize for count in collective.send_counts]
        receives = [count * receive.itemsize for count in collective.receive_counts]
        return team.alltoall_base(received, sent, receives, sends, dist.AllToAllOptions())

    def _team(self, ranks: tuple[int, ...]) -> Any:
        backend, owner = self._teams.get(ranks, (None, None))
        if backend is None or (owner is not None and not is_alive(owner)):
            backend, _ = self._teams[ranks] = self._new_team(ranks)
        return backend

    def _new_team(self, ranks: tuple[int, ...]) -> tuple[Any, dist.ProcessGroup | None]:
        """Members borrow a user's backend only if every one of them offers the same group."""
        self._times_made[ranks] += 1
        name = f"{self.name}/{'-'.join(map(str, ranks))}/{self._times_made[ranks]}"
        store, position = dist.PrefixStore(name, self._store), ranks.index(self._rank)
        backend, group = self._users.find(ranks, self.name) if self._users else (None, None)
        store.set(f"offer/{position}", "" if group is None else f"group {group.group_name}")
        offers = set(store.multi_get([f"offer/{member}" for member in range(len(ranks))]))
        if group is not None and len(offers) == 1:
            return backend, group
        return self._make_backend(store, position, ranks), None
