"""This process's place in its job, and its ways of reaching the other ranks."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import ClassVar

import torch
import torch.distributed as dist

from shardfuse.dump import NO_DUMPS, Dumper, write_to_stdout
from shardfuse.errors import CommunicationError
from shardfuse.launch.control.channel import ControlChannel
from shardfuse.launch.control.console import Console
from shardfuse.launch.control.ending import (
    report_early_exceptions,
    report_exceptions,
    report_native_errors,
)
from shardfuse.launch.control.flight_recorder import FlightRecorder, WatchedTransport
from shardfuse.launch.control.reports import named
from shardfuse.launch.control.tally import collective_tally, memory_tally
from shardfuse.launch.control.watchdog import Watchdog, last_resort
from shardfuse.launch.gpus import claim_gpu, own_gpu
from shardfuse.launch.job import Job, detect_job
from shardfuse.launch.rendezvous import holds_store, open_store
from shardfuse.launch.shared_memory import shared_zeros
from shardfuse.launch.threads import share_cores
from shardfuse.launch.transport import Collective, Kind, Renumbered, Transport
from shardfuse.launch.transports.distributed import (
    DistributedTransport,
    gloo_backends,
    nccl_backends,
)
from shardfuse.launch.transports.groups import UserGroups, make_default_group
from shardfuse.launch.transports.mpi import MpiTransport
from shardfuse.options import Options, read_options

STAND_IN: ContextVar[Communicator | None] = ContextVar("stand_in", default=None)


class Communicator:
    _instance: ClassVar[Communicator | None] = None
    is_simulated = False

    def __init__(self, job: Job, store: dist.Store, options: Options) -> None:
        self._job = job
        self._store = store
        self._options = options
        self._transports: dict[tuple[str, bool], Transport] = {}
        self._user_groups = UserGroups(job)
        self._default_groups_made = 0
        # What the ranks settled on joining: this one's GPU, or why they cannot each have one.
        self._gpu: torch.device | None = None
        self._gpu_shortage: str | None = None
        self.recorder = FlightRecorder()
        self.control = ControlChannel(job, store, options.timeout)
        self._write: Callable[[str], None] = write_to_stdout

    @classmethod
    def instance(cls) -> Communicator:
        """The job's communicator. Every rank must ask for it; the first call connects them."""
        if (stand_in := STAND_IN.get()) is not None:
            return stand_in
        if cls._instance is None:
            job, options = detect_job(), read_options()
            cls._instance = Communicator(job, open_store(job, options.timeout), options)
            if job.size > 1:
                cls._instance._join_job()
        return cls._instance

    @classmethod
    def of_one(cls) -> Communicator:
        """For a Fusion with no mesh, which each rank runs alone and without connecting."""
        return _Alone(None) if (stand_in := STAND_IN.get()) is None else stand_in.alone()

    def alone(self) -> Communicator:
        return _Alone(self)

    def part(self, ranks: Sequence[int], name: str, stream: int) -> Communicator:
        """These ranks as a job of their own, numbered from 0. Making it takes no communication.

        No other part may have the same `name`. Each `stream` has other random numbers.
        """
        return _Part(self, ranks, name, stream)

    def _control_of_part(self, job: Job, store: dist.Store, via: Transport) -> ControlChannel:
        timeout = last_resort(self._options.timeout)
        control = ControlChannel(job, store, timeout, self.recorder, is_whole_job=False)
        control.tally = collective_tally(job, via, self.recorder)
        return control

    @contextlib.contextmanager
    def as_instance(self) -> Iterator[None]:
        """Makes `instance` return this one, in the calling thread."""
        token = STAND_IN.set(self)
        try:
            yield
        finally:
            STAND_IN.reset(token)

    def rank(self) -> int:
        return self._job.rank

    def size(self) -> int:
        return self._job.size

    def local_rank(self) -> int:
        return self._job.local_rank

    def local_size(self) -> int:
        return self._job.local_size

    def barrier(self) -> None:
        messages = self.control.exchange("", "at a barrier")
        if elsewhere := [rank for rank, message in enumerate(messages) if message]:
            raise CommunicationError(
                f"the ranks are out of step: rank {self.rank()} is at a barrier, and "
                f"{named(elsewhere)} in another call; make the same calls on every rank"
            )

    def broadcast(
        self, flat: torch.Tensor, team: tuple[int, ...], purpose: str, root: int | None = None
    ) -> None:
        """In place, from `root` or the team's first rank. `purpose` completes "waiting ..."."""
        transport = self.transport(flat.device, is_private=not flat.is_cuda)
        watched = WatchedTransport(transport, self.recorder, lambda: purpose)
        collective = Collective(Kind.broadcast, team, team[0] if root is None else root)
        watched.post(collective, flat.new_empty(0), flat)()

    def process_group(self) -> dist.ProcessGroup:
        """torch's default group. If there is none, all ranks make it here, under any launcher."""
        if not dist.is_initialized():
            self._default_groups_made += 1
            store = dist.PrefixStore(f"default/{self._default_groups_made}", self._store)
            self.control.exchange("", "making torch's default group")
            make_default_group(self._job, store, self.device(), self._options.timeout)
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def adopt(self, group: dist.ProcessGroup) -> None:
        """Lets the team of exactly these ranks use the group's backend, if it has none yet."""
        self._user_groups.add(group)

    def dumper(self, options: Options) -> Dumper:
        return Dumper.chosen(options, self.rank(), self.size(), self._write)

    def draw(self, from_generator: Callable[[], int]) -> int:
        """This rank's draw from its process' generator."""
        return from_generator()

    def device(self) -> torch.device:
        """This rank's GPU, or the CPU where there is none."""
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if self._gpu_shortage is not None:
            raise CommunicationError(self._gpu_shortage)
        return self._gpu or own_gpu(self._job)

    def transport(self, device: torch.device, is_private: bool = False) -> Transport:
        """A private one shares no team with the other, and borrows no backend of the user's.

        Neither connects a team before its first collective.
        """
        for_cpu = "mpi" if self._job.launcher == "mpirun" else "gloo"
        usual = "nccl" if device.type == "cuda" else for_cpu
        is_for_host = is_private and device.type == "cpu" and self._options.transport == "nccl"
        name = usual if is_for_host else self._options.transport or usual
        if (name == "nccl") != (device.type == "cuda"):
            raise CommunicationError(
                f"SHARDFUSE_TRANSPORT={name} cannot move {device.type} tensors; unset it, or use "
                "nccl for GPUs and mpi or gloo for CPUs"
            )
        if (name, is_private) not in self._transports:
            self._transports[name, is_private] = self._open(name, is_private)
        return self._transports[name, is_private]

    def _open(self, name: str, is_private: bool) -> Transport:
        job, timeout = self._job, last_resort(self._options.timeout)
        if name == "mpi":
            return MpiTransport(job, self._options.timeout)
        if name == "nccl" and self._gpu_shortage is not None:
            raise CommunicationError(self._gpu_shortage)
        backends = nccl_backends(job, timeout) if name == "nccl" else gloo_backends(job, timeout)
        store = dist.PrefixStore("private", self._store) if is_private else self._store
        users = None if is_private else self._user_groups
        return DistributedTransport(name, job.rank, store, backends, users)

    def _join_job(self) -> None:
        job, store, timeout = self._job, self._store, self._options.timeout
        share_cores(job)
        console = Console(job.rank, store, timeout)
        self._write = console.write
        self.recorder = FlightRecorder(is_watched=True)
        self.control = ControlChannel(job, store, last_resort(timeout), self.recorder)
        watchdog = Watchdog(job, store, self.recorder, timeout)
        store.set_timeout(timedelta(seconds=last_resort(timeout)))
        report_exceptions(job.rank, watchdog)
        report_native_errors(job.rank, self.recorder)
        atexit.register(self._leave_job, console, watchdog, os.getpid())
        self._take_gpu()
        self._open_tally()

    def _open_tally(self) -> None:
        job, control = self._job, self.control
        exchange = partial(control.exchange, purpose="joining")
        memory = shared_zeros(16 * job.size, job.rank == 0, exchange) if job.is_one_host else None
        if memory is not None:
            control.tally = memory_tally(job, memory, self.recorder)
            return
        transport = self.transport(torch.device("cpu"), is_private=True)
        control.tally = collective_tally(job, transport, self.recorder)
        control.tally(0, lambda: "joining")  # it connects the ranks, which a failing one cannot

    def _take_gpu(self) -> None:
        """Makes it current, so that "cuda" means it. CPU tensors need none, so nothing raises."""
        has_gpu, shortage = torch.cuda.is_available(), ""
        try:
            if has_gpu:
                claim_gpu(self._job, self._store)
        except CommunicationError as error:
            shortage = str(error)
        self._gpu_shortage = next(filter(None, self.control.exchange(shortage, "joining")), None)
        if has_gpu and self._gpu_shortage is None:
            self._gpu = own_gpu(self._job)
            torch.cuda.set_device(self._gpu)

    def _leave_job(self, console: Console, watchdog: Watchdog, process: int) -> None:
        """Rank 0 stays while the others may need its store or its console."""
        if os.getpid() != process:  # a forked child
            return
        writes_dumps = self.rank() == 0 and bool(self._options.dumps) and not self._options.dump_dir
        watchdog.leave(stays_for_all=holds_store(self._job) or writes_dumps)
        with contextlib.suppress(RuntimeError):
            console.close()
        for _, transport in sorted(self._transports.items()):  # ranks must close them alike
            if isinstance(transport, DistributedTransport):
                transport.close()


class _Alone(Communicator):
    """A job of one rank, whose dumps are those of the rank that the process really is."""

    def __init__(self, within: Communicator | None) -> None:
        super().__init__(Job(), dist.HashStore(), read_options())
        self._within = within

    def dumper(self, options: Options) -> Dumper:
        if not options.dumps:
            return NO_DUMPS
        if (within := self._within or Communicator._instance) is not None:
            dump = within.dumper(options)
        else:
            job = detect_job()
            dump = Dumper.chosen(options, job.rank, job.size, write_to_stdout)
        # No other rank need have this Fusion, so none speaks for this one.
        return dump if dump is NO_DUMPS else replace(dump, names=options.dumps)


class _Part(Communicator):
    def __init__(self, whole: Communicator, ranks: Sequence[int], name: str, stream: int) -> None:
        size, own = len(ranks), ranks.index(whole.rank())
        # Ranks that are no further apart than a host's are taken to share one, on every rank alike.
        is_one_host = max(ranks) - min(ranks) < whole.local_size()
        job = Job(whole._job.launcher, own, size, own * is_one_host, size if is_one_host else 1)
        super().__init__(job, dist.PrefixStore(f"part/{name}", whole._store), whole._options)
        self._whole, self._ranks, self._name, self._stream = whole, tuple(ranks), name, stream
        self.recorder, self.is_simulated = whole.recorder, whole.is_simulated
        if size > 1:
            private = self.transport(torch.device("cpu"), is_private=True)
            self.control = whole._control_of_part(job, self._store, private)

    def alone(self) -> Communicator:
        rank = self._whole.rank()
        return _Part(self._whole, [rank], f"{self._name}/{rank}", self._stream)

    def dumper(self, options: Options) -> Dumper:
        return self._whole.dumper(options)

    def draw(self, from_generator: Callable[[], int]) -> int:
        return hash((from_generator(), self._stream)) % 2**63

    def device(self) -> torch.device:
        return self._whole.device()

    def transport(self, device: torch.device, is_private: bool = False) -> Transport:
        return Renumbered(self._whole.transport(device, is_private), self._ranks)


report_early_exceptions()
