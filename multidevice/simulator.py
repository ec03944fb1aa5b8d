"""Runs all ranks of a job in one process, on real kernels, and checks every message.

Each rank is a thread. A rank's collectives run one at a time, in the order that it posted them, and
each only once it is first in line on its whole team. So any order that could deadlock under NCCL's
in-order matching is reported here.

As on a stream of its own, a collective may touch its buffers at any time from its post to its wait.
Meanwhile its result holds NaNs, and writing to a buffer or letting it go is an error.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.channel import ControlChannel
from shardfuse.launch.control.flight_recorder import CallRecord, Describe
from shardfuse.launch.control.reports import named
from shardfuse.launch.control.roll_call import RollCall
from shardfuse.launch.control.tally import collective_tally
from shardfuse.launch.job import Job
from shardfuse.launch.transport import Collective, Kind, Transport, Wait, as_bytes
from shardfuse.options import read_options
from shardfuse.runtime.torch_private import ensure_cuda_device_guard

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
                result = rank_program(communicator)
            communicator.check_all_waited_for()
            return result
        except BaseException as error:
            errors.append(error)
            raise
        finally:
            network.leave(rank)

    # With no GPU, torch 2.11's CUDA build installs a device guard at the first capture, which dies
    # with that thread, and crashes the next capture. The caller's thread outlives the ranks'.
    ensure_cuda_device_guard()
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    if errors:
        raise errors[0]
    return [future.result() for future in futures]


@dataclass(eq=False)
class _Message:
    """It has copies of the rank's buffers."""

    collective: Collective
    send: torch.Tensor
    receive: torch.Tensor
    is_done: bool = False


class _InFlightBuffer:
    """A buffer in flight. Like NCCL, it keeps nothing alive."""

    def __init__(self, buffer: torch.Tensor, collective: Collective) -> None:
        if not buffer.is_contiguous():
            raise CommunicationError(f"a strided buffer was given to {collective}")
        self._storage = weakref.ref(buffer.untyped_storage())
        self._place = buffer.storage_offset() * buffer.itemsize, (buffer.nbytes,), (1,)
        self._contents = as_bytes(buffer.view(-1)).clone()
        self._collective = collective

    def release(self) -> torch.Tensor:
        """Checks that it was left alone, and returns its bytes."""
        if not self._contents.numel():
            return self._contents
        if (storage := self._storage()) is None:
            raise CommunicationError(f"a buffer was freed before the wait for {self._collective}")
        now = self._contents.new_empty(0).set_(storage, *self._place)
        if not torch.equal(now, self._contents):
            raise CommunicationError(f"a buffer was written before the wait for {self._collective}")
        return now


class _Network:
    def __init__(self, size: int) -> None:
        self.left: set[int] = set()
        self._running = size
        self._queues: list[deque[_Message]] = [deque() for _ in range(size)]
        self._awaited: dict[int, _Message] = {}
        self._lock = threading.Lock()
        # One for each rank: waking all for each message would cost the square of their number.
        self._changed = [threading.Condition(self._lock) for _ in range(size)]

    def post(self, rank: int, message: _Message) -> None:
        with self._lock:
            self._queues[rank].append(message)
            moved = [rank]
            for first in (self._queues[peer][0] for peer in moved if self._queues[peer]):
                team = first.collective.team
                queues = [self._queues[peer] for peer in team]
                if all(queue and queue[0].collective.team == team for queue in queues):
                    _deliver(messages := [queue.popleft() for queue in queues])
                    for done in messages:
                        done.is_done = True
                    moved += team
                    self._wake(team)

    def wait(self, rank: int, message: _Message) -> None:
        def is_stuck() -> bool:
            return sum(not other.is_done for other in self._awaited.values()) >= self._running

        with self._lock:
            self._awaited[rank] = message
            if is_stuck():
                self._wake(self._awaited)
            self._changed[rank].wait_for(lambda: message.is_done or is_stuck())
            if not message.is_done:
                queues = enumerate(self._queues)
                stuck = (f"rank {peer} in {q[0].collective}" for peer, q in queues if q)
                raise CommunicationError(f"deadlock: {'; '.join(stuck)}")
            del self._awaited[rank]

    def leave(self, rank: int) -> None:
        with self._lock:
            self.left.add(rank)
            self._running -= 1
            self._wake(self._awaited)

    def _wake(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._changed[rank].notify()


class _SimulatedControl(ControlChannel):
    """Gives up at once on a rank whose program has ended."""

    def __init__(
        self, job: Job, store: dist.Store, timeout: float, left: set[int], transport: Transport
    ) -> None:
        super().__init__(job, store, timeout)
        self._left = left
        self.tally = collective_tally(job, transport, self._recorder)

    def agrees(self, share: int, call: CallRecord) -> bool:
        try:
            return super().agrees(share, call)
        except CommunicationError:
            self._raise_if_ended(range(self._job.size), call.describe)
            raise

    def _start_dissent(self) -> None:
        self._dissent()  # the network ends a wait for ranks that never come

    def _raise_if_ended(self, ranks: Iterable[int], describe: Describe) -> None:
        if gone := sorted(set(self._left).intersection(ranks)):
            raise CommunicationError(
                f"{named(gone)} ended while rank {self._job.rank} is {describe()}; "
                "make the same calls on every rank"
            )

    def _wait(self, roll_call: RollCall, describe: Describe) -> None:
        for _ in range(int(self._timeout / _POLL.total_seconds())):
            with contextlib.suppress(RuntimeError):
                return self._store.wait([roll_call.complete], _POLL)
            self._raise_if_ended(roll_call.absent(), describe)
        raise CommunicationError(
            f"rank {self._job.rank} waited {self._timeout:g} s for {named(roll_call.absent())} "
            f"{describe()}; make the same calls on every rank (or raise SHARDFUSE_TIMEOUT)"
        )


class _SimulatedCommunicator(Communicator):
    name = "simulator"
    is_simulated = True

    def __init__(self, job: Job, store: dist.Store, network: _Network) -> None:
        super().__init__(job, store, read_options())
        self._network = network
        # Apart, so that whoever wraps `post` to count a plan's traffic sees no seeds or checks.
        self._private: Any = SimpleNamespace(name=self.name, post=self.post)
        self._in_flight: dict[_Message, None] = {}
        timeout = self._options.timeout
        self.control = _SimulatedControl(job, store, timeout, network.left, self._private)

    def draw(self, from_generator: Callable[[], int]) -> int:
        """The ranks share one generator, and only the first one's draw counts."""
        return 0 if self.rank() else from_generator()

    def _control_of_part(self, job: Job, store: dist.Store, via: Transport) -> ControlChannel:
        return _SimulatedControl(job, store, self._options.timeout, set(), via)

    def process_group(self) -> dist.ProcessGroup:
        raise CommunicationError(
            "simulated ranks share one process, which has one torch process group; "
            "start real ranks with `shardfuse run`"
        )

    def device(self) -> torch.device:
        return torch.device("cpu")

    def transport(self, device: torch.device, is_private: bool = False) -> Transport:
        return self._private if is_private else self

    def post(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Wait:
        message = _Message(collective, send.clone(), receive.clone().view(-1))
        if receive.is_contiguous():
            as_bytes(receive.view(-1)).fill_(0xFF)
        buffers_in_flight = _InFlightBuffer(send, collective), _InFlightBuffer(receive, collective)
        self._in_flight[message] = None
        self._network.post(self.rank(), message)

        def wait() -> None:
            self._network.wait(self.rank(), message)
            del self._in_flight[message]
            _, target = (buffer.release() for buffer in buffers_in_flight)
            target.copy_(as_bytes(message.receive))

        return wait

    def check_all_waited_for(self) -> None:
        for message in self._in_flight:
            raise CommunicationError(f"rank {self.rank()} never waited for {message.collective}")


def _deliver(messages: Sequence[_Message]) -> None:
    first, size = messages[0].collective, len(messages)
    calls = {
        (m.collective.kind, m.collective.root, m.collective.reduction, m.receive.dtype)
        for m in messages
    }
    if len(calls) > 1:
        raise CommunicationError(f"ranks {first.team} made unlike calls: {calls}")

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
