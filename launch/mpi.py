"""CPU ranks under mpirun, through mpi4py."""

import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

import torch

from shardfuse.errors import CommunicationError
from shardfuse.launch.job import Job
from shardfuse.launch.transport import Collective, Kind, Wait, as_bytes


def start_mpi(job: Job) -> Any:
    """Returns the `MPI` module, which is optional and starts MPI when it is imported."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CommunicationError(
            f"mpi4py and an MPI library are needed here, but: {error}\n"
            "Install the 'mpi' extra for the system's MPI or 'mpich' for a bundled one, "
            "or use torchrun"
        ) from error
    if job.size != MPI.COMM_WORLD.size:
        raise CommunicationError(
            f"{job.launcher} started {job.size} ranks, but MPI sees {MPI.COMM_WORLD.size}; use the "
            f"mpirun that belongs to mpi4py's library ({MPI.get_vendor()[0]})"
        )
    return MPI


class MpiTransport:
    name = "mpi"

    def __init__(self, job: Job, timeout: float) -> None:
        self._mpi = mpi = start_mpi(job)
        self._rank = job.rank
        self._timeout = timeout
        self._reductions = {"sum": mpi.SUM, "prod": mpi.PROD, "max": mpi.MAX, "min": mpi.MIN}
        self._teams: dict[tuple[int, ...], Any] = {}

    def post(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Wait:
        requests = self._start(collective, send, receive)

        def wait() -> None:
            deadline = time.monotonic() + self._timeout
            while not self._mpi.Request.Testall(requests):
                os.sched_yield()  # the rank that we wait for may need this core
                if time.monotonic() > deadline:
                    raise CommunicationError(
                        f"rank {self._rank} waited {self._timeout:g} s in {collective.kind} with "
                        f"ranks {list(collective.team)}; check that every rank makes the same "
                        "calls, or raise SHARDFUSE_TIMEOUT"
                    )

        return wait

    def _start(
        self, collective: Collective, send: torch.Tensor, receive: torch.Tensor
    ) -> list[Any]:
        team = self._team(collective.team)
        if collective.reduction is not None:
            op, total = self._reductions[collective.reduction], receive.numpy()
            if collective.kind is Kind.reduce_scatter:
                return [team.Ireduce_scatter_block(send.numpy(), total, op)]
            if collective.kind is Kind.all_reduce:
                return [team.Iallreduce(self._mpi.IN_PLACE, total, op)]
            buffers = (
                (self._mpi.IN_PLACE, total) if self._rank == collective.root else (total, None)
            )
            return [team.Ireduce(*buffers, op, collective.root_position)]
        sent, received = as_bytes(send).numpy(), as_bytes(receive).numpy()
        match collective.kind:
            case Kind.all_gather:
                return [team.Iallgather(sent, received)]
            case Kind.broadcast:
                return [team.Ibcast(received, collective.root_position)]
            case Kind.gather:
                return [team.Igather(sent, received, collective.root_position)]
            case Kind.scatter:
                return [team.Iscatter(sent, received, collective.root_position)]
        sends = [count * send.itemsize for count in collective.send_counts]
        receives = [count * receive.itemsize for count in collective.receive_counts]
        if collective.kind is Kind.all_to_all:
            return [team.Ialltoallv([sent, sends], [received, receives])]
        return [
            *(team.Irecv(received[piece], peer) for peer, piece in _pieces(receives)),
            *(team.Isend(sent[piece], peer) for peer, piece in _pieces(sends)),
        ]

    def _team(self, ranks: tuple[int, ...]) -> Any:
        """A communicator of our own, apart from the user's messages. Only members make it."""
        if ranks not in self._teams:
            world = self._mpi.COMM_WORLD
            self._teams[ranks] = world.Create_group(world.group.Incl(list(ranks)))
        return self._teams[ranks]


def _pieces(counts: Sequence[int]) -> list[tuple[int, slice]]:
    ends = itertools.accumulate(counts)
    spans = enumerate(zip(counts, ends, strict=True))
    return [(peer, slice(end - count, end)) for peer, (count, end) in spans if count]
