"""CPU ranks under mpirun, through mpi4py."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from shardfuse.errors import CommunicationError
from shardfuse.launch.job import Job
from shardfuse.launch.shared_memory import shared_zeros
from shardfuse.launch.transport import Collective, Kind, Wait, as_bytes, failure, messages
from shardfuse.launch.transports import one_host
from shardfuse.launch.transports.mpi_halves import HALVES, as_integers, half_sums
from shardfuse.launch.transports.progress_thread import ProgressThread, progress_thread

# Kills its parent, unless its input is closed in time.
_TIMER = """
import os, select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(os.getppid(), 9)
"""

# A small collective ends within these, and sooner than a system call would.
_TESTS_BEFORE_YIELDING = 32
_WORTH_A_THREAD = 1 << 15  # bytes
_LARGEST_COUNT = 2**31 - 1  # Open MPI counts elements in an int
_ALL_REDUCE = Kind.all_reduce  # looking up a member takes a tenth of one


def import_mpi() -> Any:
    """Returns the optional `MPI` module, without starting MPI."""
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CommunicationError(
            f"mpi4py and an MPI library are needed here, but: {error}\n"
            "Install the 'mpi' extra for the system's MPI or 'mpich' for a bundled one, "
            "or use torchrun"
        ) from error
    return MPI


def start_mpi(job: Job, timeout: float) -> Any:
    """Under another MPI's mpirun, a library aborts, or runs each rank as a job of its own."""
    mpi = import_mpi()
    vendor = mpi.get_vendor()[0]
    remedy = f"use the mpirun that belongs to mpi4py's library ({vendor}), or `shardfuse run`"
    if not mpi.Is_initialized():
        if vendor == "MPICH" and "OMPI_COMM_WORLD_SIZE" in os.environ and not _has_pmix(mpi):
            raise CommunicationError(f"Open MPI's mpirun started this job; {remedy}")
        with _bounded(job, timeout):
            mpi.Init_thread()
    if job.size != mpi.COMM_WORLD.size:
        raise CommunicationError(
            f"{job.launcher} started {job.size} ranks, but MPI sees {mpi.COMM_WORLD.size}; {remedy}"
        )
    return mpi


def broadcast_at_start(job: Job, value: Any, timeout: float) -> Any:
    """Rank 0's value."""
    world = start_mpi(job, timeout).COMM_WORLD
    with _bounded(job, timeout):
        return world.bcast(value)


def _has_pmix(mpi: Any) -> bool:
    return "--with-pmix" in mpi.Get_library_version()


@contextmanager
def _bounded(job: Job, timeout: float) -> Iterator[None]:
    """MPI waits for ever for a rank that never starts it, and holds Python's lock meanwhile."""
    message = (
        f"shardfuse: rank {job.rank} waited {timeout:g} s for the others to start MPI. One has "
        "ended or stalled before its first shardfuse call (or raise SHARDFUSE_TIMEOUT)."
    )
    command = [sys.executable, "-I", "-S", "-c", _TIMER, str(timeout), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as timer:
        try:
            yield
        finally:
            timer.kill()


class MpiTransport:
    name = "mpi"

    def __init__(self, job: Job, timeout: float) -> None:
        self._mpi = mpi = start_mpi(job, timeout)
        self._rank, self._is_one_host = job.rank, job.is_one_host
        self._progress = progress_thread(mpi)
        self._reductions = {"sum": mpi.SUM, "prod": mpi.PROD, "max": mpi.MAX, "min": mpi.MIN}
        self._reductions |= half_sums(mpi)
        self._teams: dict[tuple[int, ...], Any] = {}
        self._shared: dict[tuple[int, ...], one_host.SharedTeam | None] = {}
        self._floats = {torch.float32: mpi.FLOAT, torch.float64: mpi.DOUBLE}
        self._memory_at = mpi.buffer.fromaddress

    def post(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Wait:
        is_suited = self._is_one_host and one_host.is_suited(collective, send, receive)
        if is_suited and (shared := self._shared_team(collective.team)):
            request = shared.start(collective.kind, send, receive)
            return partial(self._wait, collective, [request], None)
        if collective.reduction is not None and receive.dtype in HALVES:
            collective, send, receive = as_integers(collective, send, receive)
        requests = self._start(collective, send, receive)
        is_large = collective.is_overlapped and max(send.nbytes, receive.nbytes) >= _WORTH_A_THREAD
        if progress := self._progress if is_large else None:
            progress.hand_over(requests)
        return partial(self._wait, collective, requests, progress)

    def _wait(
        self, collective: Collective, requests: list[Any], progress: ProgressThread | None
    ) -> None:
        try:
            if progress is not None:
                progress.take_back(requests)
            for request in requests:  # testing one moves them all along
                tests = 0
                while not request.Test():
                    if (tests := tests + 1) > _TESTS_BEFORE_YIELDING:
                        os.sched_yield()  # the rank that we wait for may need this core
                        if self._progress is None:  # or our part in a collective of MPI's
                            self._mpi.COMM_WORLD.Iprobe()
        except self._mpi.Exception as error:
            raise failure(collective, self._rank, error) from error

    def _start(
        self, collective: Collective, send: torch.Tensor, receive: torch.Tensor
    ) -> list[Any]:
        team = self._teams.get(collective.team) or self._new_team(collective.team)
        if collective.reduction is not None:
            op = self._reductions[collective.reduction]
            if collective.kind is _ALL_REDUCE and receive.numel() <= _LARGEST_COUNT:
                # Making an array takes as long as a small all-reduce.
                if (kind := self._floats.get(receive.dtype)) is not None:
                    memory = self._memory_at(receive.data_ptr(), receive.nbytes), kind
                    return [team.Iallreduce(self._mpi.IN_PLACE, memory, op)]
                return [team.Iallreduce(self._mpi.IN_PLACE, receive.numpy(), op)]
            return self._reduce(team, collective, op, send, receive)
        if collective.kind in (Kind.all_to_all, Kind.send_recv):
            # One member cannot tell whether another's counts are too large for an Ialltoallv.
            sends = messages(send, collective.send_counts)
            return _send_and_receive(team, sends, messages(receive, collective.receive_counts))
        sent, received = as_bytes(send), as_bytes(receive)
        if collective.kind is Kind.broadcast:
            return [team.Ibcast(piece, collective.root_position) for piece in _pieces(received)]
        return self._gather_or_scatter(team, collective, sent, received)

    def _reduce(
        self, team: Any, collective: Collective, op: Any, send: torch.Tensor, receive: torch.Tensor
    ) -> list[Any]:
        in_place, size = self._mpi.IN_PLACE, len(collective.team)
        if collective.kind is Kind.all_reduce:
            return [team.Iallreduce(in_place, piece, op) for piece in _pieces(receive.view(-1))]
        if collective.kind is Kind.reduce:
            is_root, root = self._rank == collective.root, collective.root_position
            buffers = ((in_place, x) if is_root else (x, None) for x in _pieces(receive))
            return [team.Ireduce(*pair, op, root) for pair in buffers]
        if len(send) <= _LARGEST_COUNT:
            return [team.Ireduce_scatter_block(send.numpy(), receive.numpy(), op)]
        return [
            team.Ireduce(piece, total if root == team.rank else None, op, root)
            for root, share in enumerate(send.chunk(size))
            for piece, total in zip(_pieces(share), _pieces(receive), strict=True)
        ]

    def _gather_or_scatter(
        self, team: Any, collective: Collective, sent: torch.Tensor, received: torch.Tensor
    ) -> list[Any]:
        kind, size = collective.kind, len(collective.team)
        own, whole = (received, sent) if kind is Kind.scatter else (sent, received)
        if len(own) * size <= _LARGEST_COUNT:
            if kind is Kind.all_gather:
                return [team.Iallgather(sent.numpy(), received.numpy())]
            start = team.Igather if kind is Kind.gather else team.Iscatter
            return [start(sent.numpy(), received.numpy(), collective.root_position)]
        roots = range(size) if kind is Kind.all_gather else [collective.root_position]
        to_roots = dict.fromkeys(roots, own)
        at_root = messages(whole, [len(own)] * size) if team.rank in roots else {}
        sends, receives = (at_root, to_roots) if kind is Kind.scatter else (to_roots, at_root)
        return _send_and_receive(team, sends, receives)

    def _shared_team(self, ranks: tuple[int, ...]) -> one_host.SharedTeam | None:
        if ranks not in self._shared:
            team, place = self._teams.get(ranks) or self._new_team(ranks), ranks.index(self._rank)
            with self._progress.paused() if self._progress else nullcontext():
                memory = shared_zeros(one_host.bytes_needed(len(ranks)), not place, team.allgather)
            self._shared[ranks] = one_host.SharedTeam(memory, len(ranks), place) if memory else None
        return self._shared[ranks]

    def _new_team(self, ranks: tuple[int, ...]) -> Any:
        """A communicator of our own, apart from the user's messages. Only members make it."""
        world = self._mpi.COMM_WORLD
        with self._progress.paused() if self._progress else nullcontext():
            self._teams[ranks] = world.Create_group(world.group.Incl(list(ranks)))
        return self._teams[ranks]


def _send_and_receive(
    team: Any, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]
) -> list[Any]:
    """Messages between two ranks arrive in the order that they were sent."""
    return [
        start(piece, peer)
        for start, by_peer in ((team.Irecv, receives), (team.Isend, sends))
        for peer, message in by_peer.items()
        for piece in _pieces(message)
    ]


def _pieces(buffer: torch.Tensor) -> list[Any]:
    array = buffer.numpy()
    return [array[start : start + _LARGEST_COUNT] for start in range(0, len(array), _LARGEST_COUNT)]
