"""Runs all ranks of a job in one process, on real kernels, and checks every message.

Each rank is a thread. A collective completes only when its whole team is waiting in it, so any
order that could deadlock under NCCL's in-order matching is reported here.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control import ControlChannel
from shardfuse.launch.job import Job
from shardfuse.launch.ledger import Describe
from shardfuse.launch.reports import named
from shardfuse.launch.transport import Collective, Kind, Transport, Wait
from shardfuse.options import read_options

Result = TypeVar("Result")

_POLL = timedelta(milliseconds=100)
_REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def simulate(size: int, rank_program: Callable[[Communicator], Result]) -> list[Result]:
    """Returns each rank's result, or raises the first error."""
    network, store = _Network(size), dist.HashStore()
    errors: list[BaseException] = []

    def run(rank: int) -> Result:
        try:
            job = Job("simulator", rank, size, rank, size)
            communicator = _SimulatedCommunicator(job, store, network)
            with communicator.as_instance():
                return rank_program(communicator)
        except BaseException as error:
            errors.append(error)
            raise
        finally:
            network.leave(rank)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    if errors:
        raise errors[0]
    return [future.result() for future in futures]


@dataclass(frozen=True)
class _Message:
    collective: Collective
    send: torch.Tensor
    receive: torch.Tensor


class _Network:
    def __init__(self, size: int) -> None:
        self.left: set[int] = set()
        self._running = size
        self._waiting: dict[int, _Message] = {}
        self._changed = threading.Condition()

    def exchange(self, rank: int, message: _Message) -> None:
        team = message.collective.team
        with self._changed:
            self._waiting[rank] = message
            if all(
                peer in self._waiting and self._waiting[peer].collective.team == team
                for peer in team
            ):
                _deliver([self._waiting[peer] for peer in team])
                for peer in team:
                    del self._waiting[peer]
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: rank not in self._waiting or len(self._waiting) >= self._running
            )
            if rank in self._waiting:
                stuck = (f"rank {r} in {m.collective}" for r, m in sorted(self._waiting.items()))
                raise CommunicationError(f"deadlock: {'; '.join(stuck)}")

    def leave(self, rank: int) -> None:
        with self._changed:
            self.left.add(rank)
            self._running -= 1
            self._changed.notify_all()


class _SimulatedControl(ControlChannel):
    """Gives up at once on a rank whose program has ended."""

    def __init__(self, job: Job, store: dist.Store, timeout: float, left: set[int]) -> None:
        super().__init__(job, store, timeout)
        self._left = left

    def _wait(self, keys: list[str], describe: Describe) -> None:
        for _ in range(int(self._timeout / _POLL.total_seconds())):
            with contextlib.suppress(RuntimeError):
                return self._store.wait(keys, _POLL)
            if gone := sorted(set(self._left).intersection(self._absent(keys))):
                raise CommunicationError(
                    f"{named(gone)} ended while rank {self._job.rank} is {describe()}; "
                    "make the same calls on every rank"
                )
        raise CommunicationError(
            f"rank {self._job.rank} waited {self._timeout:g} s for {named(self._absent(keys))} "
            f"{describe()}; make the same calls on every rank (or raise SHARDFUSE_TIMEOUT)"
        )


class _SimulatedCommunicator(Communicator):
    name = "simulator"
    is_simulated = True

    def __init__(self, job: Job, store: dist.Store, network: _Network) -> None:
        super().__init__(job, store, read_options())
        self._network = network
        self.control = _SimulatedControl(job, store, self._options.timeout, network.left)

    def draw(self, from_generator: Callable[[], int]) -> int:
        """The ranks share one generator, and only the first one's draw counts."""
        return 0 if self.rank() else from_generator()

    def process_group(self) -> dist.ProcessGroup:
        raise CommunicationError(
            "simulated ranks share one process, which has one torch process group; "
            "start real ranks with `shardfuse run`"
        )

    def device(self) -> torch.device:
        return torch.device("cpu")

    def transport(self, device: torch.device) -> Transport:
        return self

    def post(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Wait:
        return lambda: self._network.exchange(
            self.rank(), _Message(collective, send, receive.view(-1))
        )


def _deliver(messages: Sequence[_Message]) -> None:
    first, size = messages[0].collective, len(messages)
    calls = {
        (m.collective.kind, m.collective.root, m.collective.reduction, m.receive.dtype)
        for m in messages
    }
    if len(calls) > 1 or not all(
        m.send.is_contiguous() and m.receive.is_contiguous() for m in messages
    ):
        raise CommunicationError(f"ranks {first.team} made unlike or strided calls: {calls}")

    def reduced(buffers: list[torch.Tensor]) -> torch.Tensor:
        assert first.reduction is not None
        return functools.reduce(_REDUCTIONS[first.reduction], _of_one_size(buffers, first))

    sends, receives = [m.send for m in messages], [m.receive for m in messages]
    delivered: Sequence[torch.Tensor]
    match first.kind:
        case Kind.all_reduce | Kind.reduce:
            delivered = [reduced(receives)] * size
        case Kind.all_gather | Kind.gather:
            delivered = [torch.cat(_of_one_size(sends, first))] * size
        case Kind.reduce_scatter:
            delivered = reduced(sends).tensor_split(size)
        case Kind.broadcast:
            delivered = [receives[first.root_position]] * size
        case Kind.scatter:
            delivered = sends[first.root_position].tensor_split(size)
        case Kind.all_to_all | Kind.send_recv:
            pieces = [m.send.split_with_sizes(m.collective.send_counts) for m in messages]
            for position, message in enumerate(messages):
                if tuple(len(row[position]) for row in pieces) != message.collective.receive_counts:
                    raise CommunicationError(
                        f"sends and receives differ in size in {message.collective}"
                    )
            delivered = [torch.cat(column) for column in zip(*pieces, strict=True)]
    for rank, receive, data in zip(first.team, receives, delivered, strict=True):
        if first.kind not in (Kind.reduce, Kind.gather) or rank == first.root:
            _of_one_size([receive, data], first)[0].copy_(data)


def _of_one_size(buffers: list[torch.Tensor], collective: Collective) -> list[torch.Tensor]:
    if len({buffer.shape for buffer in buffers}) > 1:
        raise CommunicationError(
            f"buffers of {[len(b) for b in buffers]} elements meet in {collective}"
        )
    return buffers
