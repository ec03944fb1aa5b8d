"""NCCL and Gloo, through torch.distributed. Both run this same code.

Each team gets a backend of its own, outside torch's registry of groups. So only members make it,
and a default group that the user makes, before or after, is left alone. A team whose ranks
already share a group of the user's borrows that backend instead, as NCCL's cost GPU memory.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.control.channel import ControlChannel
from shardfuse.launch.job import LOOPBACK, Job
from shardfuse.launch.transport import Collective, IsDone, Kind, Wait, as_bytes, failure, messages
from shardfuse.launch.transports.groups import UserGroups, keep_on_loopback
from shardfuse.launch.transports.torch_private import (
    all_gather_of,
    end_batch_of,
    gloo_options,
    is_alive,
    reduce_scatter_of,
    start_batch_of,
    with_timeout,
)

# From a team's store, this rank's place in it, and the team.
MakeBackend = Callable[[dist.Store, int, tuple[int, ...]], Any]

_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}
_TAG = 0x5F  # apart from the user's own messages, on a borrowed Gloo backend


def gloo_backends(job: Job, timeout: float) -> MakeBackend:
    """Two members connect when they first talk. All pairs at once cost the store a request each."""
    gloo: Any = dist.ProcessGroupGloo

    def devices() -> list[Any]:
        if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
            return [gloo.create_device(interface=x, lazy_init=True) for x in interfaces.split(",")]
        if job.is_one_host:
            return [gloo.create_device(hostname=LOOPBACK, lazy_init=True)]
        return [gloo.create_default_device(lazy_init=True)]

    def make(store: dist.Store, position: int, team: tuple[int, ...]) -> Any:
        options = gloo_options(gloo, devices(), timeout)
        # A connection of its own, as Gloo's threads ask it while this one may block in the other.
        return gloo(store.clone(), position, len(team), options)  # type: ignore[attr-defined]

    return make


def nccl_backends(job: Job, timeout: float) -> MakeBackend:
    if not dist.is_nccl_available():
        raise CommunicationError("this build of torch has no NCCL; install a CUDA build of torch")
    keep_on_loopback(job, "NCCL_SOCKET_IFNAME")
    nccl: Any = dist.ProcessGroupNCCL

    def make(store: dist.Store, position: int, team: tuple[int, ...]) -> Any:
        options = with_timeout(nccl.Options(), timeout)
        options.global_ranks_in_group = list(team)
        options.group_name = f"shardfuse-{_short_name(team)}"
        return nccl(store, position, len(team), options)

    return make


def _short_name(team: tuple[int, ...]) -> str:
    """It is part of every key of the team's, and the store refuses a key over 8 KiB."""
    return hashlib.sha256(repr(team).encode()).hexdigest()[:16]


@dataclass
class _Team:
    backend: Any
    user_group: dist.ProcessGroup | None = None  # if the backend is borrowed from it
    is_connected: bool = False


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
        self._teams: dict[tuple[int, ...], _Team] = {}
        self._times_made: Counter[tuple[int, ...]] = Counter()

    def post(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Wait:
        try:
            team = self._team(collective.team)
            if collective.kind is Kind.send_recv:
                works = self._start_batch(team, collective, send, receive)
            else:
                works = [self._start(team.backend, collective, send, receive)]
            team.is_connected = True
        except RuntimeError as error:
            raise failure(collective, self._rank, error) from error

        def wait() -> IsDone | None:
            try:
                for work in works:
                    work.wait()
                return _completion_test(works[-1]) if self.name == "nccl" and works else None
            except RuntimeError as error:
                raise failure(collective, self._rank, error) from error

        return wait

    def close(self) -> None:
        for team in self._teams.values():
            if team.user_group is None:
                team.backend.shutdown()
        self._teams.clear()

    def _start_batch(
        self, team: _Team, collective: Collective, send: torch.Tensor, receive: torch.Tensor
    ) -> list[Any]:
        """Only the real messages: an all-to-all would connect every pair, and send to each."""
        backend, own = team.backend, collective.team.index(self._rank)
        if backend.supports_coalescing and not team.is_connected:
            # NCCL's first call needs every member, and some may have no message.
            backend.allreduce(receive.new_zeros(1, dtype=torch.uint8), dist.ReduceOp.MAX).wait()
        sends = messages(send, collective.send_counts)
        receives = messages(receive, collective.receive_counts)
        if own in sends:
            receives.pop(own).copy_(sends.pop(own))
        # NCCL's sends and receives can deadlock unless they are one batch.
        if is_batch := backend.supports_coalescing and bool(sends or receives):
            start_batch_of(backend)()
        works = [backend.recv([piece], peer, _TAG) for peer, piece in receives.items()]
        works += [backend.send([piece], peer, _TAG) for peer, piece in sends.items()]
        return [end_batch_of(backend)()] if is_batch else works

    def _start(
        self, backend: Any, collective: Collective, send: torch.Tensor, receive: torch.Tensor
    ) -> Any:
        if collective.reduction is not None:
            op = _REDUCTIONS[collective.reduction]
            if collective.kind is Kind.all_reduce:
                return backend.allreduce(receive, op)
            if collective.kind is Kind.reduce:
                return backend.reduce(receive, collective.root_position, op)
            options: Any = dist.ReduceScatterOptions()
            options.reduceOp = op
            return reduce_scatter_of(backend)(receive, send, options)
        sent, received = as_bytes(send), as_bytes(receive)

        def pieces_at_root(buffer: torch.Tensor) -> list[list[torch.Tensor]]:
            is_root = self._rank == collective.root
            return [list(buffer.chunk(len(collective.team)))] if is_root else []

        match collective.kind:
            case Kind.all_gather:
                return all_gather_of(backend)(received, sent)
            case Kind.broadcast:
                return backend.broadcast(received, collective.root_position)
            case Kind.gather:
                options = dist.GatherOptions()
                options.rootRank = collective.root_position
                return backend.gather(pieces_at_root(received), [sent], options)
            case Kind.scatter:
                options = dist.ScatterOptions()
                options.rootRank = collective.root_position
                return backend.scatter([received], pieces_at_root(sent), options)
        sends = [count * send.itemsize for count in collective.send_counts]
        receives = [count * receive.itemsize for count in collective.receive_counts]
        return backend.alltoall_base(received, sent, receives, sends, dist.AllToAllOptions())

    def _team(self, ranks: tuple[int, ...]) -> _Team:
        team = self._teams.get(ranks)
        if team is None or (team.user_group is not None and not is_alive(team.user_group)):
            team = self._teams[ranks] = self._new_team(ranks)
        return team

    def _new_team(self, ranks: tuple[int, ...]) -> _Team:
        """Members borrow a user's backend only if every one of them offers the same group."""
        self._times_made[ranks] += 1
        name = f"{self.name}/{_short_name(ranks)}/{self._times_made[ranks]}"
        store, position = dist.PrefixStore(name, self._store), ranks.index(self._rank)
        if self._users is not None:
            backend, group = self._users.find(ranks, self.name)
            timeout = store.timeout.total_seconds()  # type: ignore[attr-defined]
            members = Job(rank=position, size=len(ranks))
            offers = ControlChannel(members, store, timeout).exchange(
                "" if group is None else f"group {group.group_name}",
                f"making a team, counted by their places in {list(ranks)}",
            )
            if group is not None and len(set(offers)) == 1:
                return _Team(backend, group)
        return _Team(self._make_backend(store, position, ranks))


def _completion_test(work: Any) -> IsDone | None:
    """NCCL's wait holds up the current stream, not the host, so the watchdog has to follow it.

    It gets the future that torch's own thread completes. Unlike the work, that holds no tensor,
    and reading it calls no CUDA function, which could spoil a graph that is being captured.
    torch follows no captured work, and none under TORCH_NCCL_BLOCKING_WAIT, where it has ended.
    """
    if torch.cuda.is_current_stream_capturing() or work.is_completed():
        return None
    is_done: IsDone = work.get_future_result().done
    return is_done
